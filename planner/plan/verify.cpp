#include "planner/plan/verify.h"

#include <algorithm>
#include <utility>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/plan/step_floor.h"
#include "planner/step/passes/structure.h"

namespace dtplan {
namespace {

void check_placements(const Plan& plan, const Program& program) {
  const Graph& graph = plan.graph();
  const Pins pins(plan.model(), plan.mesh);
  const auto reject = [&](TensorId tensor, const Placement& placement, const std::string& rule) {
    throw Rejection("'{}' is in {}, but {}", graph.tensors[tensor].name,
                    to_string(plan.text(tensor, placement)), rule);
  };
  const auto expect = [&](TensorId tensor, const Placement& placement, const Placement& wanted,
                          std::string_view why) {
    if (placement != wanted)
      reject(tensor, placement, fmt::format("{} {}", why, to_string(plan.text(tensor, wanted))));
  };

  for (int index = 0; index < count(graph.inputs); ++index) {
    const GraphInput& input = graph.inputs[index];
    if (pins.tensors.contains(input.tensor)) {
      expect(input.tensor, plan.inputs[index], pins.tensors.at(input.tensor), "it is pinned to");
    } else if (!may_arrive_in(plan.inputs[index], input.kind, graph.tensors[input.tensor].type.shape,
                              plan.mesh)) {
      reject(input.tensor, plan.inputs[index],
             "with no pin a parameter arrives in R or S(d), a batch in R or S(0), and a buffer in R");
    }
  }
  for (int index = 0; index < count(graph.outputs); ++index) {
    const GraphOutput& output = graph.outputs[index];
    if (pins.outputs.contains(index)) {
      expect(output.tensor, plan.outputs[index], pins.outputs.at(index), "it is pinned to");
    } else if (output.placed_like() != kNone) {
      expect(output.tensor, plan.outputs[index], plan.inputs[output.placed_like()],
             "a gradient or an update ends where its input is, in");
    } else if (!plan.is_explicit &&
               !may_end_in(plan.outputs[index], graph.tensors[output.tensor].type.shape, plan.mesh)) {
      reject(output.tensor, plan.outputs[index], "with no pin an output ends in R or S(d)");
    }
  }

  // Until a pinned tensor has reached its pin, only moves may read it.
  std::vector<bool> reached_pin(graph.tensors.size());
  for (int index = 0; index < count(program.commands); ++index) {
    for (const int read : program.commands[index].reads) {
      if (read == kNone || !pins.tensors.contains(program.values[read].tensor)) continue;
      const auto& [tensor, placement] = program.values[read];
      reached_pin[tensor] = reached_pin[tensor] || placement == pins.tensors.at(tensor);
      if (!reached_pin[tensor] && program.commands[index].as<Instruction::Redistribution>() == nullptr) {
        expect(tensor, placement, pins.tensors.at(tensor), "it is pinned to");
      }
    }
  }
}

void check_time(std::string_view field, Nanoseconds claimed, Nanoseconds actual) {
  if (claimed == actual) return;
  throw Rejection("{} is {}, but it comes to {}; plan again", field, to_microseconds(claimed),
                  to_microseconds(actual));
}

void check_count(std::string_view field, int64_t claimed, int64_t actual) {
  if (claimed != actual) throw Rejection("{} is {}, but it comes to {}; plan again", field, claimed, actual);
}

void check_prices(const Plan& plan, const Program& program) {
  for (int index = 0; index < count(program.commands); ++index) {
    at_place([&] { return describe_command(program, index); },
             [&] {
               check_time("time_us", plan.instructions[index].time, program.commands[index].time());
               check_count("comm_bytes", plan.instructions[index].comm_bytes,
                           program.commands[index].comm_bytes(plan.mesh));
             });
  }
  const Summary& claimed = plan.summary;
  const Summary& actual = program.summary;
  check_time("summary.step_time_us", claimed.step_time, actual.step_time);
  check_time("summary.objective_us", claimed.objective, actual.objective);
  check_time("summary.compute_us", claimed.compute, actual.compute);
  check_time("summary.bubble_us", claimed.bubble, actual.bubble);
  check_time("summary.mean_bubble_us", claimed.mean_bubble, actual.mean_bubble);
  check_time("summary.comm_us", claimed.comm, actual.comm);
  check_count("summary.comm_bytes", claimed.comm_bytes, actual.comm_bytes);
  check_count("summary.collectives", claimed.collectives, actual.collectives);
  check_count("summary.peak_memory_bytes", claimed.peak_memory_bytes, actual.peak_memory_bytes);
  for (size_t kind = 0; kind < actual.memory.size(); ++kind)
    check_count(fmt::format("summary.memory_bytes.{}", kMemoryKindNames[kind]), claimed.memory[kind],
                actual.memory[kind]);
  // The first release's plans record no floor and no overheads.
  if (claimed.step_floor != 0) check_time("summary.step_floor_us", claimed.step_floor, step_floor(plan));
  for (size_t kind = 0; kind < actual.overheads.size() && claimed.overheads != Overheads{}; ++kind)
    check_count(fmt::format("summary.overhead_bytes.{}", kOverheadNames[kind]), claimed.overheads[kind],
                actual.overheads[kind]);
  check_count("summary.fallback_ops", claimed.fallback_ops, actual.fallback_ops);
  if (claimed.lower_bound < 0 || claimed.lower_bound > actual.objective) {
    throw Rejection(
        "summary.lower_bound_us is {}, but a bound lies between 0 and the objective, {}; plan again",
        to_microseconds(claimed.lower_bound), to_microseconds(actual.objective));
  }
  if (plan.memory_limit && actual.tensor_bytes() > *plan.memory_limit) {
    throw Rejection("the plan needs {}, over its limit of {}", format_bytes(actual.tensor_bytes()),
                    format_bytes(*plan.memory_limit));
  }
  if (plan.fits_gpu && actual.device_memory_bytes() > plan.cluster.gpu.memory_bytes) {
    throw Rejection("the plan needs {} on a GPU of {}", format_bytes(actual.device_memory_bytes()),
                    format_bytes(plan.cluster.gpu.memory_bytes));
  }
}

Program lower_if_legal(const Plan& plan) {
  Program program = lower(plan);
  check_placements(plan, program);
  if (plan.is_explicit) check_only_explicit_moves(program);
  return program;
}

}  // namespace

Program verify(const Plan& plan) {
  Program program = lower_if_legal(plan);
  check_prices(plan, program);
  return program;
}

Program reprice(Plan& plan) {
  Program program = lower_if_legal(plan);
  const Summary& recorded = plan.summary;
  const bool bound_holds =
      recorded.objective == program.summary.objective && recorded.lower_bound <= recorded.objective;
  record_program(program, bound_holds ? recorded.lower_bound : 0, plan);
  program.summary = plan.summary;
  if (plan.memory_limit && plan.summary.tensor_bytes() > *plan.memory_limit) {
    logging::warn(
        "the plan now needs {}, over the limit of {} that it was made for; plan again to keep to it",
        format_bytes(plan.summary.tensor_bytes()), format_bytes(*plan.memory_limit));
  }
  return program;
}

namespace {

bool ends_job(const Program::Command& command) {
  return command.computes() || command.as<Instruction::Output>() != nullptr;
}

}  // namespace

void check_only_explicit_moves(const Program& program) {
  const Graph& graph = program.graph();
  const std::vector<Program::Command>& steps = program.commands;
  for (int index = 0; index < count(steps); ++index) {
    if (program.commands[index].collectives.empty()) continue;
    const int last =
        static_cast<int>(std::find_if(steps.begin() + index, steps.end(), ends_job) - steps.begin());
    const auto* reader = last < count(steps) ? steps[last].as<Instruction::Op>() : nullptr;
    if (reader != nullptr && graph.nodes[reader->node].is(OpKind::redistribute)) continue;
    const std::string who = reader != nullptr ? graph.describe(reader->node)
                                              : describe_command(program, std::min(last, count(steps) - 1));

    const Program::Value& start = program.values[std::ranges::max(program.commands[index].reads)];
    const std::string has = to_string(program.text(start.tensor, start.placement));
    const Move& move = program.commands[index].collectives[0].move;
    Placement needed = start.placement;
    for (int axis = 0; axis < count(needed) && index == last; ++axis)
      needed[axis] = has_axis(move.axes, axis) ? AxisPlacement{} : needed[axis];
    for (int step = index; step < last; ++step) {
      const auto* moved = steps[step].as<Instruction::Redistribution>();
      if (moved != nullptr && moved->tensor == start.tensor && moved->from == needed) needed = moved->to;
    }
    throw Rejection(
        "{} needs '{}' in {}, but it is in {}. That takes {}, which --explicit forbids; add a "
        "redistribute op",
        who, graph.tensors[start.tensor].name, to_string(program.text(start.tensor, needed)), has,
        to_string(move, program.mesh));
  }
}

}  // namespace dtplan
