#pragma once

#include <vector>

#include "planner/plan/search_space.h"

namespace dtplan {

/// The cheapest way to read a root through some views in a given placement: redistribute the root, look
/// through the views, and redistribute what they show. States are indices into the two route tables.
class Access {
 public:
  /// `tensor` is a root, or a view of one.
  Access(SearchSpace& space, TensorId tensor);

  /// The root's state in which the views are applied.
  int via(int from, int to) const;
  /// The state of the views' result when the root is in `state`.
  int image(int state) const { return images_[state]; }

  double time(int from, int to) const {
    const int middle = via(from, to);
    return root_.time(from, middle) + view_.time(images_[middle], to);
  }
  double bytes_made(int from, int to) const {
    const int middle = via(from, to);
    return root_.bytes_made(from, middle) + view_.bytes_made(images_[middle], to);
  }

  bool communicates(int from, int to) const {
    const int middle = via(from, to);
    return root_.communicates(from, middle) || view_.communicates(images_[middle], to);
  }

 private:
  const RouteTable& root_;
  const RouteTable& view_;
  std::vector<int> images_;
  /// By the wanted state: one best middle for every start, or a middle for each.
  std::vector<std::vector<int>> middles_;
};

}  // namespace dtplan
