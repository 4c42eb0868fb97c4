#include "planner/plan/overlap/async_reshards.h"

#include <algorithm>

namespace dtplan {
namespace {

class AsyncReshardFinder {
 public:
  explicit AsyncReshardFinder(const Program& program)
      : program_(program),
        graph_(program.graph()),
        roles_(program.step->roles),
        roots_(program.step->roots),
        touched_at_(graph_.tensors.size(), kNone) {}

  std::vector<AsyncReshard> run() {
    std::vector<AsyncReshard> reshards;
    for (int begin = 0, end = 0; begin < count(program_.commands); begin = end) {
      const TensorId root = resharded_root(begin);
      for (end = begin + 1; root != kNone && end < count(program_.commands) && resharded_root(end) == root;)
        ++end;
      if (root != kNone) {
        if (AsyncReshard reshard = reshard_of(root, begin, end); !reshard.collectives.empty())
          reshards.push_back(std::move(reshard));
      }
      for (const std::vector<int>* values :
           {&program_.commands[end - 1].reads, &program_.commands[end - 1].writes}) {
        for (const int value : *values) {
          if (value != kNone) touched_at_[root_of(value)] = end - 1;
        }
      }
    }
    return reshards;
  }

 private:
  TensorId root_of(int value) const { return roots_[program_.values[value].tensor]; }
  int64_t bytes_of(int value) const {
    const auto& [tensor, placement] = program_.values[value];
    return local_bytes(graph_.tensors[tensor].type, placement, program_.mesh);
  }

  /// The root of the weight or gradient that a command moves or views; kNone for any other command.
  TensorId resharded_root(int index) const {
    const Program::Command& command = program_.commands[index];
    if (command.as<Instruction::Redistribution>() == nullptr && !command.is_view()) return kNone;
    const TensorId root = root_of(command.writes[0]);
    return roles_[root] == TensorRole::activation || roles_[root] == TensorRole::optimizer_state ? kNone
                                                                                                 : root;
  }

  bool accumulates(int node) const { return node != kNone && graph_.nodes[node].operation->accumulates; }

  /// Whether the command only accumulates `root` or hands it over, and so can be put off with the wait.
  bool only_settles(int index, TensorId root) const {
    if (index == count(program_.commands)) return false;
    const Program::Command& command = program_.commands[index];
    const auto* op = command.as<Instruction::Op>();
    return (command.as<Instruction::Output>() != nullptr || (op != nullptr && accumulates(op->node))) &&
           root_of(command.reads[0]) == root;
  }

  AsyncReshard reshard_of(TensorId root, int begin, int end) const {
    AsyncReshard reshard;
    if (roles_[root] != TensorRole::parameter)
      reshard.kind =
          accumulates(graph_.tensors[root].producer) ? AsyncReshard::of_sum : AsyncReshard::of_result;
    reshard.after = touched_at_[root];
    // A weight that was gathered in an earlier task would be held for every micro-batch in flight.
    if (reshard.kind == AsyncReshard::of_weight) {
      const auto first = std::ranges::lower_bound(program_.commands, program_.commands[begin].segment, {},
                                                  &Program::Command::segment);
      reshard.after = std::max(reshard.after, static_cast<int>(first - program_.commands.begin()) - 1);
    }
    Nanoseconds longest = -1;
    for (int index = begin; index < end; ++index) {
      const Program::Command& command = program_.commands[index];
      reshard.behind.push_back(index);
      if (command.as<Instruction::Redistribution>() == nullptr) continue;
      if (reshard.made_bytes == 0) reshard.source_bytes = bytes_of(command.reads[0]);
      reshard.made_bytes += bytes_of(command.writes[0]);
      if (command.collectives.empty()) continue;
      reshard.ahead.insert(reshard.ahead.end(), reshard.behind.begin(), reshard.behind.end());
      reshard.behind.clear();
      const Program::Collective& collective = command.collectives[0];
      reshard.collectives.push_back(
          {collective.move, bytes_of(command.reads[0]), bytes_of(command.writes[0])});
      reshard.is_once = command.is_once;
      if (collective.time > longest)
        reshard.lane = lane_of(collective.move.axes, program_.mesh, program_.cluster);
      longest = std::max(longest, collective.time);
    }
    if (reshard.kind != AsyncReshard::of_weight && only_settles(end, root)) {
      reshard.behind.push_back(end);
    } else {
      reshard.behind.clear();
      // A compiled graph's gradient waits for its update, or for the stack of its layers, as a sum does.
      if (graph_.is_compiled && roles_[root] == TensorRole::gradient) reshard.kind = AsyncReshard::of_sum;
    }
    return reshard;
  }

  const Program& program_;
  const Graph& graph_;
  const std::vector<TensorRole>& roles_;
  const std::vector<TensorId>& roots_;
  std::vector<int> touched_at_;  ///< By root.
};

}  // namespace

std::vector<AsyncReshard> find_reshards(const Program& program) { return AsyncReshardFinder(program).run(); }

}  // namespace dtplan
