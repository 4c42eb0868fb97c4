#include "planner/plan/access.h"

#include <algorithm>
#include <limits>

namespace dtplan {

Access::Access(SearchSpace& space, TensorId tensor)
    : root_(space.routes(space.schedule().root(tensor))),
      view_(space.routes(tensor)),
      middles_(view_.size()) {
  const std::vector<Schedule::ViewStep> views = space.schedule().views(tensor);
  for (int state = 0; state < root_.size(); ++state) {
    const Placement* placement = &root_.placement(state);
    for (auto view = views.begin(); view != views.end() && placement != nullptr; ++view) {
      const std::optional<Strategy>& strategy =
          space.catalog().of(view->node).through_view(*placement, space.mesh());
      placement = strategy ? &strategy->outputs[view->result] : nullptr;
    }
    images_.push_back(placement == nullptr ? -1 : view_.find(*placement));
  }

  // Views that only rearrange leave every move's cost as it is, so it is as good to move the root.
  const bool rearranges = std::ranges::none_of(views, [&](const Schedule::ViewStep& view) {
    const Body& body = space.graph().nodes[view.node].body();
    return element_count(body.result_type(view.result).shape) !=
           element_count(body.steps[body.first_read_slot()].type.shape);
  });
  std::vector<double> least(root_.size());
  for (int to = 0; to < view_.size(); ++to) {
    const int direct = static_cast<int>(std::ranges::find(images_, to) - images_.begin());
    if (rearranges && direct < root_.size()) {
      middles_[to] = {direct};
      continue;
    }
    middles_[to].resize(root_.size());
    std::ranges::fill(least, std::numeric_limits<double>::infinity());
    for (int middle = 0; middle < root_.size(); ++middle) {
      if (images_[middle] < 0) continue;
      const double after = view_.time(images_[middle], to);
      for (int from = 0; from < root_.size(); ++from) {
        const double total = root_.time(from, middle) + after;
        middles_[to][from] = total < least[from] ? middle : middles_[to][from];
        least[from] = std::min(least[from], total);
      }
    }
  }
}

int Access::via(int from, int to) const { return middles_[to][middles_[to].size() == 1 ? 0 : from]; }

}  // namespace dtplan
