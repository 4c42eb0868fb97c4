#pragma once

#include <optional>
#include <vector>

#include "planner/solver/core/problem.h"

namespace dtplan::solver {

/// A problem without its proxies. A proxy is a node that costs nothing, holds one usage, and is tied to one
/// or two others only by prohibited pairs. It is how a format with one usage a node says that a usage depends
/// on two.
class WithoutProxies {
 public:
  /// Nothing unless something is prohibited, and proxies account for all of it. `whole` must outlive the
  /// result.
  static std::optional<WithoutProxies> of(const Problem& whole);

  const Problem& problem() const { return problem_; }
  Choice expand(const Choice& choice) const;

 private:
  /// Its states are columns in each table.
  struct Proxy {
    int node;
    Usage usage;
    std::vector<Term> ties;
  };
  explicit WithoutProxies(const Problem& whole) : whole_(&whole) {}
  /// Given the states of the nodes that it is tied to. Negative if none is allowed.
  int lightest_state(const Proxy& proxy, int first, int last) const;
  /// Negative if the proxy prohibits some pair of its neighbours' states.
  int usage_table(const Proxy& proxy);
  bool build();

  const Problem* whole_;
  Problem problem_;
  std::vector<Proxy> proxies_;
  std::vector<int> new_node_;  ///< Negative for a proxy.
};

}  // namespace dtplan::solver
