#include "planner/plan/ring.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "planner/plan/timeline.h"
#include "planner/step/passes/rewriter.h"

namespace dtplan {
namespace {

/// The attention op as it runs on some of the keys; null if it has more than a causal mask. A forward op
/// gives a row that sees none of them a log-sum-exp of -inf, so that it counts for nothing in the merge.
std::shared_ptr<const Operation> on_some_keys(const Operation& operation) {
  const bool is_forward = operation.traits.form == OpForm::forward;
  Body body = operation.body;
  constexpr int kForwardOperands = 3, kBackwardOperands = 6;
  if (operation.traits.kind != OpKind::attention || operation.traits.is_derived() || body.window > 0 ||
      body.chunk > 0 ||
      std::ranges::count(body.reads, true) != (is_forward ? kForwardOperands : kBackwardOperands))
    return nullptr;
  body.whole_dims.clear();
  if (!is_forward) return with_body(operation, std::move(body));

  const Shape& output = body.result_type(0).shape;
  if (body.results.size() < 2 || body.result_type(1).shape != Shape(output.begin(), output.end() - 1))
    return nullptr;
  const auto append = [&](Equation equation) {
    body.equations.push_back(std::move(equation));
    return count(body.equations) - 1;
  };
  const auto is_peak = [](const Equation& one) {
    return one.as<prim::Reduce>() != nullptr && one.as<prim::Reduce>()->reduction.kind == Reduction::max;
  };
  const auto by_row =
      static_cast<int>(std::ranges::find_if(body.equations, is_peak) - body.equations.begin());
  const TensorType type = body.result_type(1);
  const int peak = append({prim::Reshape{}, {by_row}, type});
  const int lowest = append({prim::Constant{-HUGE_VAL, 0}, {}, {{}, type.dtype}});
  const int sees_none = append({prim::Map{prim::Function::eq}, {peak, lowest}, {type.shape, DType::boolean}});
  body.results[1] = append({prim::Map{prim::Function::where}, {sees_none, lowest, body.results[1]}, type});
  return with_body(operation, std::move(body));
}

/// Whether all ranks have equal pieces, which are sharded, summed or the same.
bool has_even_pieces(const Placement& placement, const Mesh& mesh) {
  for (int axis = 0; axis < count(placement); ++axis) {
    const AxisPlacement& entry = placement[axis];
    if (entry.is_single() || (entry.is_shard() && entry.sub_dim.size() != mesh.size(axis))) return false;
  }
  return !placement.back().is_partial() || placement.back().reduction == Reduction{};
}

/// The one cut that these axes make together, if each splits what the one before has left.
std::optional<SubDim> joint_cut(const Placement& placement, AxisSet axes, const Mesh& mesh) {
  std::optional<SubDim> joint;
  for (int axis = 0; axis < count(placement); ++axis) {
    const SubDim& cut = placement[axis].sub_dim;
    if (!has_axis(axes, axis)) continue;
    if (cut.size() != mesh.size(axis) || (joint && (joint->dim != cut.dim || joint->unit != cut.period)))
      return std::nullopt;
    joint = {cut.dim, joint ? joint->period : cut.period, cut.unit};
  }
  return joint;
}

/// Carries the pieces' cut from the all-gathers on through the ops, or with none, back from the
/// reduce-scatters.
class RingBuilder {
 public:
  RingBuilder(const CostModel& costs, const Program& program, const std::vector<int>& members, AxisSet axes)
      : costs_(costs),
        program_(program),
        members_(members),
        ring_{axes, program.mesh.with_pieces(program.mesh.group_size(axes)),
              std::vector<Ring::Member>(members.size())} {}

  std::shared_ptr<const Ring> run() {
    const auto gathers = [&](int index) { return is_gather(program_.commands[index]); };
    ring_.gathers = std::ranges::any_of(members_, gathers);
    for (int turn = 0; turn < ring_.size(); ++turn) {
      const int place = ring_.gathers ? turn : ring_.size() - 1 - turn;
      if (!(command(place).as<Instruction::Op>() != nullptr ? add_op(place) : add_collective(place)))
        return nullptr;
    }
    if (!is_wired()) return nullptr;
    price();
    return std::make_shared<const Ring>(std::move(ring_));
  }

 private:
  const Program::Command& command(int place) const { return program_.commands[members_[place]]; }
  const TensorType& type_of(int value) const {
    return program_.graph().tensors[program_.values[value].tensor].type;
  }
  static bool is_gather(const Program::Command& command) {
    const auto* step = command.as<Instruction::Redistribution>();
    return step != nullptr && step->move.kind == MoveKind::all_gather;
  }

  /// False if the value has another cut already.
  bool cut(int value, const AxisPlacement& piece) {
    return cuts_.emplace(value, piece).first->second == piece;
  }

  bool add_collective(int place) {
    const auto* step = command(place).as<Instruction::Redistribution>();
    if (step == nullptr || step->move.axes != ring_.axes ||
        program_.step->roles[step->tensor] != TensorRole::activation ||
        type_of(command(place).reads[0]).is_ragged())
      return false;
    const bool gathers = step->move.kind == MoveKind::all_gather;
    if (!gathers && (step->move.kind != MoveKind::reduce_scatter ||
                     step->from[std::countr_zero(ring_.axes)].reduction != Reduction{} ||
                     !is_floating(type_of(command(place).reads[0]).dtype)))
      return false;
    Placement piece = gathers ? step->to : step->from;
    const std::optional<SubDim> joint = joint_cut(gathers ? step->from : step->to, ring_.axes, program_.mesh);
    if (!joint) return false;
    piece.push_back(AxisPlacement::sharded(*joint));
    ring_.members[place].sharded.values = {{piece}};
    return has_even_pieces(piece, ring_.mesh) &&
           cut(gathers ? command(place).writes[0] : command(place).reads[0], piece.back());
  }

  bool add_op(int place) {
    const Program::Command& own = command(place);
    const Instruction::Op& op = *own.as<Instruction::Op>();
    const Node& node = program_.graph().nodes[op.node];
    Ring::Member& member = ring_.members[place];
    const Body& whole = node.body();
    const auto is_ragged = [](const Equation& equation) { return equation.type.is_ragged(); };
    if (!own.collectives.empty() || own.send || node.operation->accumulates || node.phase == Phase::update ||
        whole.contains<prim::Random>() || whole.contains<prim::Custom>() || whole.contains<prim::Opaque>() ||
        whole.contains<prim::Linalg>() || whole.contains<prim::Route>() ||
        node.operation->traits.kind == OpKind::convolution || std::ranges::any_of(whole.equations, is_ragged))
      return false;
    member.operation = whole.is_attention ? on_some_keys(*node.operation) : node.operation;
    if (!member.operation) return false;
    const Body& body = member.operation->body;
    std::vector<std::pair<int, int>> operands;  // The program's value, and the body's.
    for (int slot = 0; slot < body.input_count(); ++slot) {
      if (body.reads[slot]) operands.emplace_back(own.reads[slot], slot);
    }
    for (int result = 0; result < count(own.writes); ++result)
      operands.emplace_back(own.writes[result], body.results[result]);
    std::vector<Demand> demands;
    for (const auto& [value, inside] : operands) {
      if (cuts_.contains(value) && is_made_here(value)) demands.push_back({inside, cuts_.at(value)});
    }
    if (demands.empty() || !std::ranges::all_of(demands, &AxisPlacement::is_shard, &Demand::placement) ||
        !split(member, op.strategy, demands))
      return false;
    return std::ranges::all_of(operands, [&](const std::pair<int, int>& operand) {
      const Placement& piece = member.piece(operand.second);
      return has_even_pieces(piece, ring_.mesh) &&
             (!is_made_here(operand.first) || cut(operand.first, piece.back()));
    });
  }

  bool split(Ring::Member& member, const Strategy& strategy, const std::vector<Demand>& demands) const {
    const Body& body = member.operation->body;
    const Splitter splitter(body);
    std::vector<Split> splits;
    for (int axis = 0; axis < ring_.mesh.axis_count(); ++axis) {
      std::optional<Split> along =
          splitter.split(axis + 1 == ring_.mesh.axis_count() ? demands : demands_of(body, strategy, axis));
      if (!along) return false;
      splits.push_back(std::move(*along));
    }
    member.merges =
        body.is_attention && member.operation->traits.form == OpForm::forward && splits.back().communicates();
    if (member.merges) {
      // Only a cut of the keys has a softmax to merge, and leaves the output whole.
      if (splits.back().values[0].made.is_shard() || splits.back().values[body.results[0]].made.is_shard())
        return false;
      for (Split::Entry& entry : splits.back().values) entry = entry.made.is_shard() ? entry : Split::Entry{};
    }
    std::vector<const Split*> pointers;
    for (const Split& along : splits) pointers.push_back(&along);
    std::optional<ShardedBody> sharded = combine_splits(pointers, ring_.mesh);
    const auto fills = [](const Split::Entry& entry) { return entry.fills_operands; };
    if (!sharded || std::ranges::any_of(splits, &Split::communicates) ||
        std::ranges::any_of(splits.back().values, fills))
      return false;
    member.sharded = std::move(*sharded);
    return true;
  }

  bool is_made_here(int value) const {
    return std::ranges::any_of(
        members_, [&](int index) { return std::ranges::count(program_.commands[index].writes, value) > 0; });
  }
  bool is_read_here(int value) const {
    return std::ranges::any_of(
        members_, [&](int index) { return std::ranges::count(program_.commands[index].reads, value) > 0; });
  }

  /// All-gathers bring pieces in, reduce-scatters take them out, and some op of one pass works on them.
  bool is_wired() const {
    const Node* first = nullptr;
    for (int place = 0; place < ring_.size(); ++place) {
      const Program::Command& own = command(place);
      if (const auto* op = own.as<Instruction::Op>()) {
        if (op->is_view) continue;
        const Node& node = program_.graph().nodes[op->node];
        if (first == nullptr) first = &node;
        const std::optional<Stages>& stages = program_.step->stages;
        if ((node.phase == Phase::forward) != (first->phase == Phase::forward) ||
            (stages && stages->segment_of_node[op->node] !=
                           stages->segment_of_node[first - program_.graph().nodes.data()]))
          return false;
      } else if (is_made_here(own.reads[0]) == is_gather(own) ||
                 is_read_here(own.writes[0]) != is_gather(own)) {
        return false;
      }
    }
    return first != nullptr;
  }

  double piece_bytes(int value, const Placement& piece) const {
    return static_cast<double>(local_bytes(type_of(value), piece, ring_.mesh));
  }

  /// What it takes to put one piece's results with the others'. Sums and merges are kept in float32.
  double joined_bytes(int place) const {
    const Ring::Member& member = ring_.members[place];
    double bytes = 0;
    for (int result = 0; result < count(command(place).writes); ++result) {
      const int value = command(place).writes[result];
      const Placement& piece = member.piece(member.operation->body.results[result]);
      const double passes = !piece.back().is_shard()               ? 1 + 8.0 / size_of(type_of(value).dtype)
                            : costs_.framework().uses_copy_engines ? 0
                                                                   : 2;
      bytes += is_read_here(value) ? 0 : passes * piece_bytes(value, piece);
    }
    return bytes;
  }

  /// With `piece` for the kernels of one turn and `hop` for its sends,
  ///
  ///     time = piece + (n - 1) * max(piece + slowdown * min(piece, hop), hop)
  ///
  /// and one more send if it both gathers and scatters, since it then starts with the rank's own piece.
  void price() {
    const Cluster& cluster = program_.cluster;
    const Move pass_on{MoveKind::permute, ring_.axes};
    const bool is_direct =
        cluster.framework.uses_copy_engines && lane_of(pass_on.axes, program_.mesh, cluster) == Lane::node;
    const int pieces = ring_.pieces();
    Nanoseconds piece = 0, hop = 0, last_hop = 0;
    double host_us = 0;
    for (int place = 0; place < ring_.size(); ++place) {
      Ring::Member& member = ring_.members[place];
      if (command(place).is_view()) continue;
      if (member.operation) {
        const double joined = joined_bytes(place);
        const Nanoseconds own = costs_.piece_time(member.operation->body, member.sharded, ring_.mesh) +
                                (joined > 0 ? costs_.pass_time(joined) : 0);
        piece += own;
        member.time = pieces * own;
        host_us += (joined > 0 ? 2 : 1) * cluster.host.op_us;
        continue;
      }
      const double bytes = piece_bytes(command(place).reads[0], member.piece());
      const Nanoseconds own =
          is_direct ? std::llround(1e3 * cluster.gpu.launch_us + bytes / cluster.levels.front().gb_per_s)
                    : costs_.move_time(pass_on, std::llround(bytes), std::llround(bytes));
      hop += own;
      member.time = (pieces - 1) * own;
      host_us += cluster.host.collective_us;
      if (is_gather(command(place))) continue;
      piece += costs_.pass_time((is_direct ? 1 : 3) * bytes);  // Adding to the sum that arrives.
      last_hop += ring_.gathers ? own : 0;
    }
    const double slowdown = is_direct ? 0 : cluster.gpu.overlap_slowdown;
    const Nanoseconds slowed = piece + std::llround(slowdown * static_cast<double>(std::min(piece, hop)));
    ring_.time = piece + (pieces - 1) * std::max(slowed, hop) + last_hop;
    // With copy engines, one call of a library issues all the pieces.
    ring_.host_time = std::llround(1e3 * std::min(host_us, 1e9)) * (is_direct ? 1 : pieces);
  }

  const CostModel& costs_;
  const Program& program_;
  const std::vector<int>& members_;
  Ring ring_;
  std::map<int, AxisPlacement> cuts_;  ///< Of the values that members make.
};

}  // namespace

std::shared_ptr<const Ring> RingMaker::make(const std::vector<int>& members) {
  // Far more than the matmuls of one layer's projections, with their views.
  constexpr size_t kMaxMembers = 64;
  if (members.size() > kMaxMembers) return nullptr;
  std::vector<uint64_t> key;
  std::vector<int> made;
  AxisSet axes = 0;
  int first_segment = kNone;
  for (const int index : members) {
    const Program::Command& command = program_.commands[index];
    if (command.ring || command.as<Instruction::Output>() != nullptr) return nullptr;
    if (const auto* step = command.as<Instruction::Redistribution>()) {
      const TensorType& type = program_.graph().tensors[step->tensor].type;
      key.insert(key.end(), {Hash{}(type.shape), static_cast<uint64_t>(type.dtype), Hash{}(step->from),
                             Hash{}(step->to), static_cast<uint64_t>(program_.step->roles[step->tensor])});
      axes |= step->move.axes;
    } else if (const int node = command.as<Instruction::Op>()->node; command.computes()) {
      const std::optional<Stages>& stages = program_.step->stages;
      const int segment = stages ? stages->segment_of_node[node] : 0;
      if (first_segment == kNone) first_segment = segment;
      key.insert(key.end(), {static_cast<uint64_t>(program_.graph().nodes[node].phase),
                             static_cast<uint64_t>(segment - first_segment)});
    }
    key.push_back(std::bit_cast<uintptr_t>(command.sharded.get()));
    for (const int value : command.reads) key.push_back(std::ranges::find(made, value) - made.begin());
    made.insert(made.end(), command.writes.begin(), command.writes.end());
  }
  if (axes == 0) return nullptr;
  return memoized(known_, key, [&] { return RingBuilder(costs_, program_, members, axes).run(); });
}

void join_ring(const std::shared_ptr<const Ring>& ring, const std::vector<int>& members, Program& program) {
  for (int place = 0; place < count(members); ++place) {
    program.commands[members[place]].ring = ring;
    program.commands[members[place]].ring_place = place;
  }
}

void mark_ring_values(Program& program) {
  program.is_whole.assign(program.values.size(), true);
  for (int last = 0; last < count(program.commands); ++last) {
    Program::Command& end = program.commands[last];
    if (!end.ring || end.ring_place + 1 < end.ring->size()) continue;
    const int begin = last - end.ring_place;
    for (int index = begin; index < last; ++index)
      std::ranges::move(std::exchange(program.commands[index].frees, {}), std::back_inserter(end.frees));
    // The sends of a ring are over when it ends, so what only its own commands read is freed there.
    for (int index = last; index >= begin; --index) {
      const Program::Command& command = program.commands[index];
      for (const int value : command.writes) {
        const auto views_it_whole = [&](const Program::Command& later) {
          return later.is_view() && std::ranges::max(later.reads) == value &&
                 std::ranges::any_of(later.writes, [&](int view) -> bool { return program.is_whole[view]; });
        };
        program.is_whole[value] = std::ranges::count(end.frees, value) == 0 ||
                                  std::any_of(program.commands.begin() + index + 1,
                                              program.commands.begin() + last + 1, views_it_whole);
      }
    }
  }
}

}  // namespace dtplan
