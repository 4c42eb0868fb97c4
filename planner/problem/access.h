#pragma once

#include <vector>

#include "planner/problem/search_space.h"

namespace dtplan {

/// The cheapest way to read a root through some views in a given placement: redistribute the root, look
/// through the views, and redistribute what they show. States are indices into the two route tables.
class Access {
 public:
  /// `tensor` is a root, or a view of one.
  Access(const SearchSpace& space, TensorId tensor);

  const RouteTable& root() const { return root_; }
  const RouteTable& view() const { return view_; }
  /// The root's state that shows `to` with no further move, where it is as good to move the root; else -1.
  int direct(int to) const { return directs_[to]; }
  /// Some root's state that shows `to`, or -1.
  int preimage(int to) const { return preimages_[to]; }

  double time(int from, int to) const {
    return direct(to) >= 0 ? root_.from(from).time(direct(to)) : through_views(from).time(to);
  }
  double bytes_made(int from, int to) const;
  bool communicates(int from, int to) const;
  template <class Visit>
  void for_each_leg(int from, int to, Visit&& visit) const {
    if (direct(to) == from) return;
    root_.from(from).for_each_leg(via(from, to), visit);
    if (direct(to) < 0) through_views(from).for_each_leg(to, visit);
  }
  template <class Visit>
  void for_each_move(int from, int to, Visit&& visit) const {
    for_each_leg(from, to, [&](const RouteTree::Leg& leg) { visit(leg.move); });
  }

  /// Each includes its two ends. The views are applied between them.
  struct Routes {
    std::vector<int> of_root, of_view;
  };
  Routes routes(int from, int to) const;

  /// MoveGraph::spread, from the root's states to the view's or back. If `is_direct`, only the view's direct
  /// states matter.
  void spread(std::vector<double>& values, MoveGraph::Direction direction, const MoveGraph::Tolls& tolls,
              bool is_direct) const;

 private:
  const RouteTree& through_views(int from) const;
  /// The root's state in which the views are applied.
  int via(int from, int to) const;

  const RouteTable& root_;
  const RouteTable& view_;
  std::vector<int> images_, preimages_, directs_;
  LazyList<RouteTree> view_trees_;
};

}  // namespace dtplan
