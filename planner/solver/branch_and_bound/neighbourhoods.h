#pragma once

#include <array>
#include <vector>

#include "planner/solver/branch_and_bound/substitution.h"
#include "planner/solver/core/effort.h"
#include "planner/solver/core/incidence.h"
#include "planner/solver/core/random.h"

namespace dtplan::solver {

/// Adaptive large-neighbourhood search (ALNS): picks the states that a search around the incumbent may use.
/// Each kind of neighbourhood gets work in proportion to
///
///     0.25 + (its recent gain per work) / (the best kind's)
///
/// and is kept at the size at which most searches can finish.
class Neighbourhoods {
 public:
  enum Kind : int {
    one_region,    ///< Connected nodes are free.
    few_regions,   ///< So that one can take the memory that another gives up.
    many_regions,  ///< The same, for small trades.
    crossover,     ///< Every node may take its state in one of a few other choices.
    below_hubs,    ///< All is free but the nodes with very many neighbours, which make the whole so hard.
    kKinds
  };

  /// `problem` is in normal form, and must outlive this.
  explicit Neighbourhoods(const Problem& problem);

  /// Keeps a choice that is good at some multipliers, to cross with and to show where to look.
  void remember(Choice choice, Random& random);
  /// The searches for one batch, longest first: enough to keep `threads` busy beside the batch's branches,
  /// whose work is `longest` at most and `total` in all.
  std::vector<Kind> next_kinds(int threads, double longest, double total) const;
  StateLists draw(Kind kind, const Choice& centre, Random& random) const;
  void record(Kind kind, bool was_finished, double work, double gain);

 private:
  struct Record {
    double size = 64;
    double work = 1e6;  ///< Of one search, as a running mean.
    double gain = 0;    ///< The same.
    double turn = 0;    ///< The work that it has had, over its share.
    bool is_new = true;
  };
  int region_seed(const Choice& centre, Random& random) const;
  double share(int kind) const;
  void free_node(int node, StateLists& states) const;
  void free_below_hubs(Random& random, StateLists& states) const;
  void free_region(int seed, int size, Random& random, StateLists& states) const;

  const Problem& problem_;
  Incidence incidence_;
  std::array<Record, kKinds> records_;
  std::vector<Choice> others_;
  std::vector<int> hubs_;
};

}  // namespace dtplan::solver
