#include "planner/problem/access.h"

#include <algorithm>
#include <limits>

#include "planner/base/cancellation.h"

namespace dtplan {
namespace {

constexpr double kUnreached = std::numeric_limits<double>::infinity();

/// view_strategy() for many placements, which have few distinct entries between them.
class ViewImages {
 public:
  ViewImages(const Splitter& splitter, int result, const Mesh& mesh)
      : splitter_(splitter), result_(splitter.body().results[result]), mesh_(mesh) {}

  /// False if the placement cannot pass.
  bool pass(Placement& placement) {
    chosen_.clear();
    for (const AxisPlacement& entry : placement) {
      const std::optional<Split>& split = memoized(splits_, entry, [&] {
        return splitter_.split({{splitter_.body().first_read_slot(), entry}});
      });
      if (!split) return false;
      chosen_.push_back(&*split);
    }
    const std::optional<ShardedBody> sharded = combine_splits(chosen_, mesh_);
    if (!sharded || !follows_from_operands(splitter_, *sharded, mesh_)) return false;
    placement = sharded->values[result_].held();
    return true;
  }

 private:
  const Splitter& splitter_;
  int result_;
  const Mesh& mesh_;
  HashMap<AxisPlacement, std::optional<Split>> splits_;
  std::vector<const Split*> chosen_;
};

}  // namespace

Access::Access(const SearchSpace& space, TensorId tensor)
    : root_(space.routes(space.op_order().root(tensor))),
      view_(space.routes(tensor)),
      preimages_(view_.size(), -1),
      view_trees_(root_.size()) {
  std::vector<ViewImages> views;
  // Views that only rearrange leave every move's cost as it is, so it is as good to move the root.
  bool rearranges = true;
  for (const OpOrder::ViewStep& view : space.op_order().views(tensor)) {
    const Body& body = space.graph().nodes[view.node].body();
    views.emplace_back(space.catalog().of(view.node).splitter(), view.result, space.mesh());
    rearranges = rearranges && element_count(body.result_type(view.result).shape) ==
                                   element_count(body.equations[body.first_read_slot()].type.shape);
  }
  Placement placement;
  for (int state = 0; state < root_.size(); ++state) {
    throw_if_cancelled();
    placement = root_.placement(state);
    const bool passes = std::ranges::all_of(views, [&](ViewImages& view) { return view.pass(placement); });
    const int image = images_.emplace_back(passes ? view_.find(placement) : -1);
    if (image >= 0 && preimages_[image] < 0) preimages_[image] = state;
  }
  directs_ = rearranges ? preimages_ : std::vector<int>(view_.size(), -1);
}

const RouteTree& Access::through_views(int from) const {
  return view_trees_.get(from, [&] {
    std::vector<RouteTree::Start> starts;
    const RouteTree& before = root_.from(from);
    for (int middle = 0; middle < root_.size(); ++middle) {
      if (images_[middle] >= 0) starts.push_back({images_[middle], before.time(middle)});
    }
    return RouteTree(view_, starts);
  });
}

int Access::via(int from, int to) const {
  if (direct(to) >= 0) return direct(to);
  const RouteTree& after = through_views(from);
  const RouteTree& before = root_.from(from);
  const int image = after.start(to);
  int middle = preimages_[image];
  while (images_[middle] != image || before.time(middle) != after.time(image)) ++middle;
  return middle;
}

double Access::bytes_made(int from, int to) const {
  return root_.from(from).bytes_made(via(from, to)) +
         (direct(to) >= 0 ? 0 : through_views(from).bytes_made(to));
}

bool Access::communicates(int from, int to) const {
  bool any = false;
  for_each_move(from, to, [&](const Move& move) { any = any || move.is_collective(); });
  return any;
}

Access::Routes Access::routes(int from, int to) const {
  return {root_.from(from).route(via(from, to)),
          direct(to) >= 0 ? std::vector{to} : through_views(from).route(to)};
}

void Access::spread(std::vector<double>& values, MoveGraph::Direction direction,
                    const MoveGraph::Tolls& tolls, bool is_direct) const {
  const bool is_forward = direction == MoveGraph::Direction::forward;
  if (is_forward || !is_direct) (is_forward ? root_ : view_).spread(values, direction, tolls);
  thread_local std::vector<double> across;
  across.assign((is_forward ? view_ : root_).size(), kUnreached);
  for (int state = 0; state < root_.size(); ++state) {
    const int image = images_[state];
    if (image < 0) continue;
    double& target = across[is_forward ? image : state];
    target = std::min(target, values[is_forward ? state : image]);
  }
  values.swap(across);
  if (!is_forward || !is_direct) (is_forward ? view_ : root_).spread(values, direction, tolls);
}

}  // namespace dtplan
