#include "planner/plan/overlap/rings.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "planner/plan/ring.h"

namespace dtplan {
namespace {

class RingFinder {
 public:
  RingFinder(const CostModel& costs, Program& program)
      : program_(program),
        commands_(program.commands),
        maker_(costs, program),
        maker_of_(program.values.size(), kNone),
        readers_(program.values.size()),
        order_(commands_.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    place_ = order_;
    for (const int index : order_) {
      for (const int value : commands_[index].writes) maker_of_[value] = index;
      for (const int value : commands_[index].reads) {
        if (value != kNone && (readers_[value].empty() || readers_[value].back() != index))
          readers_[value].push_back(index);
      }
    }
  }

  bool run() {
    const Framework& framework = program_.cluster.framework;
    bool has_any = false;
    for (int op = 0; op < count(commands_); ++op) {
      if (!multiplies(op) || commands_[op].ring || commands_[op].is_once) continue;
      const bool is_attention = body_of(op).is_attention;
      if (!framework.has(is_attention ? Overlap::attention : Overlap::matmuls) ||
          (is_attention && framework.context == ContextMethod::all_gather))
        continue;
      Members gathered = {op}, scattered = {op};
      add_gathers(op, op, gathered);
      for (const int value : commands_[op].writes) add_scatter(value, op, scattered);
      Members wider = gathered;
      if (is_attention) {
        wider.insert(scattered.begin(), scattered.end());
      } else {
        add_readers(op, wider);
      }
      has_any = take_best(op, {wider, gathered, scattered}) || has_any;
    }
    if (!has_any) return false;
    std::vector<Program::Command> ordered;
    ordered.reserve(order_.size());
    for (const int index : order_) ordered.push_back(std::move(commands_[index]));
    commands_ = std::move(ordered);
    return true;
  }

 private:
  using Members = std::set<int>;

  /// In commands. The backward pass of a layer's three projections, with their views, has fewer.
  static constexpr int kReach = 48;

  const Body& body_of(int index) const {
    return program_.graph().nodes[commands_[index].as<Instruction::Op>()->node].body();
  }
  bool multiplies(int index) const {
    return commands_[index].computes() && body_of(index).contains<prim::Contract>();
  }
  bool is_move(int index, MoveKind kind) const {
    const auto* step = commands_[index].as<Instruction::Redistribution>();
    return step != nullptr && step->move.kind == kind &&
           program_.step->roles[step->tensor] == TensorRole::activation;
  }
  bool is_near(int index, int op) const {
    return index != kNone && !commands_[index].ring &&
           !(commands_[index].is_once && (program_.graph().microbatches > 1 || program_.step->stages)) &&
           commands_[index].segment == commands_[op].segment &&
           std::abs(place_[index] - place_[op]) <= kReach;
  }
  /// A view, or an op that only hands its one result on.
  bool is_link(int index) const {
    const Program::Command& command = commands_[index];
    return command.is_view() || (command.computes() && !multiplies(index) && command.writes.size() == 1 &&
                                 readers_[command.writes[0]].size() == 1);
  }

  /// Adds the all-gathers that reach `reader` through links, with those links. Returns whether there are any.
  bool add_gathers(int reader, int op, Members& members) const {
    bool has_any = false;
    for (const int value : commands_[reader].reads) {
      const int maker = value == kNone ? kNone : maker_of_[value];
      if (!is_near(maker, op)) continue;
      if (is_move(maker, MoveKind::all_gather) || (is_link(maker) && add_gathers(maker, op, members))) {
        members.insert(maker);
        has_any = true;
      }
    }
    return has_any;
  }

  /// Adds the other matmuls that read what the members have gathered.
  void add_readers(int op, Members& members) const {
    for (const int member : Members(members)) {
      if (member != op) add_readers_of(member, op, members);
    }
  }

  bool add_readers_of(int maker, int op, Members& members) const {
    bool has_any = false;
    for (const int reader : readers_[commands_[maker].writes[0]]) {
      if (members.contains(reader) || !is_near(reader, op)) continue;
      if ((multiplies(reader) && !body_of(reader).is_attention) ||
          (commands_[reader].is_view() && add_readers_of(reader, op, members))) {
        members.insert(reader);
        has_any = true;
      }
    }
    return has_any;
  }

  /// Adds the reduce-scatter that is the value's only way on, and all the matmuls that lead to it.
  void add_scatter(int value, int op, Members& members) const {
    while (readers_[value].size() == 1 && is_near(readers_[value][0], op)) {
      const int reader = readers_[value][0];
      if (is_move(reader, MoveKind::reduce_scatter)) {
        if (add_terms(reader, op, members)) members.insert(reader);
        return;
      }
      if (!is_link(reader)) return;
      value = commands_[reader].writes[0];
    }
  }

  bool add_terms(int reader, int op, Members& members) const {
    bool has_any = false;
    for (const int value : commands_[reader].reads) {
      const int maker = value == kNone ? kNone : maker_of_[value];
      if (!is_near(maker, op) || readers_[value].size() > 1) continue;
      if (multiplies(maker) || (is_link(maker) && add_terms(maker, op, members))) {
        members.insert(maker);
        has_any = true;
      }
    }
    return has_any;
  }

  bool take_best(int op, std::initializer_list<Members> candidates) {
    // A ring that hides less of its collectives is within the prices' error.
    constexpr int kLeastHiddenPart = 10;
    std::vector<std::pair<Nanoseconds, std::vector<int>>> gains;
    for (const Members& candidate : candidates) {
      if (candidate.size() == 1) continue;
      std::vector<int> members(candidate.begin(), candidate.end());
      std::ranges::sort(members, {}, [&](int index) { return place_[index]; });
      const std::shared_ptr<const Ring> ring = maker_.make(members);
      if (!ring) continue;
      Nanoseconds gain = -std::max(ring->time, ring->host_time), sending = 0;
      for (const int index : members) {
        gain += commands_[index].time();
        sending += commands_[index].time() - commands_[index].compute;
      }
      if (gain > sending / kLeastHiddenPart) gains.emplace_back(gain, std::move(members));
    }
    std::ranges::sort(gains, std::greater());
    for (const auto& [gain, members] : gains) {
      const bool gathers = maker_.make(members)->gathers;
      if (!bring_together(members, place_[gathers ? op : members.back()])) continue;
      join_ring(maker_.make(members), members, program_);
      return true;
    }
    return false;
  }

  /// Moves the members to `anchor`. Of the commands between them, those go first that they need, or that were
  /// before it and do not need them. False if one that they need needs them too, or is an op still to come.
  bool bring_together(const std::vector<int>& members, int anchor) {
    const int first = place_[members.front()], end = place_[members.back()] + 1;
    enum Mark : uint8_t { kMember = 1, kDependent = 2, kNeeded = 4 };
    std::vector<int> marks(end - first);
    // The commands of an earlier ring stay together, so they share the mark of its first.
    const auto mark_of = [&](int index) -> int& {
      return marks[place_[index] - commands_[index].ring_place - first];
    };
    const auto for_each_maker = [&](int index, auto&& visit) {
      for (const int value : commands_[index].reads) {
        if (value != kNone && maker_of_[value] != kNone && place_[maker_of_[value]] >= first)
          visit(maker_of_[value]);
      }
    };
    for (const int index : members) mark_of(index) = kMember;
    for (int at = first; at < end; ++at) {
      int& own = mark_of(order_[at]);
      for_each_maker(order_[at],
                     [&](int maker) { own |= own != kMember && mark_of(maker) != 0 ? kDependent : 0; });
    }
    for (int at = end - 1; at >= first; --at) {
      const int own = mark_of(order_[at]);
      if ((own & kNeeded) != 0 &&
          ((own & kDependent) != 0 || (at > anchor && commands_[order_[at]].computes())))
        return false;
      if ((own & (kMember | kNeeded)) != 0)
        for_each_maker(order_[at],
                       [&](int maker) { mark_of(maker) |= mark_of(maker) == kMember ? 0 : kNeeded; });
    }
    std::vector<std::pair<int, int>> turns;
    for (int at = first; at < end; ++at) {
      const int own = mark_of(order_[at]);
      turns.emplace_back(own == kMember                                ? 1
                         : own == kNeeded || (own == 0 && at < anchor) ? 0
                                                                       : 2,
                         order_[at]);
    }
    std::ranges::stable_sort(turns, {}, &std::pair<int, int>::first);
    for (int at = first; at < end; ++at) place_[order_[at] = turns[at - first].second] = at;
    return true;
  }

  Program& program_;
  std::vector<Program::Command>& commands_;
  RingMaker maker_;
  std::vector<int> maker_of_;              ///< By value.
  std::vector<std::vector<int>> readers_;  ///< By value.
  std::vector<int> order_, place_;         ///< The commands as they will run, and each one's place there.
};

}  // namespace

bool form_rings(const CostModel& costs, Program& program) {
  const auto may_circle = [&](const Program::Command& command) {
    const auto* step = command.as<Instruction::Redistribution>();
    return step != nullptr && program.step->roles[step->tensor] == TensorRole::activation &&
           (step->move.kind == MoveKind::all_gather || step->move.kind == MoveKind::reduce_scatter);
  };
  return std::ranges::any_of(program.commands, may_circle) && RingFinder(costs, program).run();
}

}  // namespace dtplan
