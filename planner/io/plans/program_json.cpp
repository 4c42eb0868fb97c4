#include "planner/io/plans/program_json.h"

#include <array>
#include <cmath>
#include <map>

#include "planner/base/overloaded.h"
#include "planner/io/text/json.h"
#include "planner/plan/pytorch_limits.h"
#include "planner/plan/ring.h"
#include "planner/problem/cut_propagation.h"
#include "planner/step/passes/microbatches.h"

namespace dtplan::io {
namespace {

// clang-format off
constexpr std::array kFunctionNames = {
    "neg", "abs", "bitwise_not", "floor", "ceil", "round", "trunc",
    "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh",
    "asinh", "acosh", "atanh", "erf", "erfc", "erfcx", "ndtri", "lgamma", "digamma", "airy_ai",
    "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "i0e", "i1e",
    "scaled_modified_bessel_k0", "scaled_modified_bessel_k1",
    "add", "sub", "mul", "div", "fmod", "pow", "maximum", "minimum",
    "atan2", "copysign", "igamma", "igammac", "zeta",
    "chebyshev_polynomial_t", "chebyshev_polynomial_u", "chebyshev_polynomial_v", "chebyshev_polynomial_w",
    "hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p", "nextafter",
    "bitwise_and", "gcd", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift",
    "eq", "lt", "le", "where"};
// clang-format on
static_assert(kFunctionNames.size() == static_cast<size_t>(prim::Function::where) + 1,
              "each prim::Function needs its name in torch or torch.special");

/// JSON has no infinities, and a string could be an argument's own value.
Json number(double real) {
  return std::isfinite(real) ? Json(real) : Json{{"real", fmt::format("{}", real)}};
}

Json attribute_json(const Attribute& attribute) {
  return std::visit(Overloaded{
                        [](std::monostate) { return Json(); },
                        [](double real) { return number(real); },
                        [](Slot slot) {
                          return Json{{"slot", slot.index}};
                        },
                        [](const Attribute::List& items) {
                          Json list = Json::array();
                          for (const Attribute& item : items) list.push_back(attribute_json(item));
                          return list;
                        },
                        [](const auto& plain) { return Json(plain); },
                    },
                    attribute.value);
}

/// Its name, then its parameters.
Json primitive_json(const Equation& equation) {
  const auto named = [](const char* name, const auto&... parameters) {
    return Json::array({Json(name), Json(parameters)...});
  };
  return std::visit(
      Overloaded{
          [&](const prim::Input&) { return named("input"); },
          [&](const prim::Constant& p) {
            return named("constant", is_floating(equation.type.dtype) ? number(p.real) : Json(p.integer));
          },
          [&](const prim::Iota&) { return named("iota"); },
          [&](const prim::Random& p) { return named("random", p.draw); },
          [&](const prim::Map& p) { return named("map", kFunctionNames[static_cast<size_t>(p.function)]); },
          [&](const prim::Cast&) { return named("cast"); },
          [&](const prim::Bitcast&) { return named("bitcast"); },
          [&](const prim::Reduce& p) { return named("reduce", to_string(p.reduction), p.dims); },
          [&](const prim::Scan& p) { return named("scan", to_string(p.reduction), p.dim); },
          [&](const prim::Sort& p) { return named("sort", p.dim, p.descending); },
          [&](const prim::Contract& p) { return named("contract", p.lhs, p.rhs, p.result); },
          [&](const prim::Reshape&) { return named("reshape"); },
          [&](const prim::Transpose& p) { return named("transpose", p.order); },
          [&](const prim::Broadcast&) { return named("broadcast"); },
          [&](const prim::Slice& p) { return named("slice", p.dim, p.start, p.step); },
          [&](const prim::Concat& p) { return named("concat", p.dim); },
          [&](const prim::Gather& p) { return named("gather", p.addressing); },
          [&](const prim::Scatter& p) {
            return named("scatter", p.addressing, p.combine ? Json(to_string(*p.combine)) : Json());
          },
          [&](const auto&) { return named("opaque"); },
      },
      equation.primitive);
}

Json axes_json(AxisSet axes) {
  Json list = Json::array();
  for (int axis = 0; axes >> axis != 0; ++axis) {
    if (has_axis(axes, axis)) list.push_back(axis);
  }
  return list;
}

Json index_or_null(int index) { return index == kNone ? Json() : Json(index); }

/// By output's name: the part of a dim that runs over the batch's samples, as [dim, period, unit].
std::map<std::string, Json> sample_dims(const Model& model, const Mesh& mesh) {
  const Graph& graph = model.graph;
  const OpOrder op_order(graph, Pins(model, mesh));
  SplitCatalog catalog(graph);
  CutPropagation propagation(graph, op_order, catalog);
  const int64_t samples = batch_size(graph);
  for (const GraphInput& input : graph.inputs) {
    const Shape& shape = graph.tensors[input.tensor].type.shape;
    if (input.kind == InputKind::input && samples > 1 && !shape.empty() && shape[0] == samples)
      propagation.add_cut(input.tensor, SubDim::whole(shape, 0));
  }
  propagation.spread();
  // An op that keeps its operand's shape keeps its samples, though it may not read them or split by them.
  for (const Node& node : graph.nodes) {
    if (node.inputs.size() != 1 || node.inputs[0] == kNone) continue;
    for (const TensorId result : node.outputs) {
      if (!propagation.cuts(result).empty() ||
          graph.tensors[result].type.shape != graph.tensors[node.inputs[0]].type.shape)
        continue;
      for (const SubDim& cut : propagation.cuts(node.inputs[0])) propagation.add_cut(result, cut);
      propagation.spread();
    }
  }
  std::map<std::string, Json> dims;
  for (const GraphOutput& output : graph.outputs) {
    const std::vector<SubDim>& cuts = propagation.cuts(output.tensor);
    if (cuts.empty()) continue;
    const SubDim& first = *std::ranges::min_element(cuts, {}, &SubDim::dim);
    dims[output.name] = Json::array({first.dim, first.period, first.unit});
  }
  return dims;
}

/// Writes kernels, and lists the layouts that they name.
class KernelWriter {
 public:
  const std::vector<Json>& layouts() const { return layouts_; }

  int layout(const TensorType& type, const Placement& placement) {
    Json entries = Json::array();
    for (const AxisPlacement& entry : placement) {
      const SubDim& cut = entry.sub_dim;
      const Json shard = entry.is_shard() ? Json::array({cut.dim, cut.period, cut.unit}) : Json();
      entries.push_back(entry.is_partial() ? Json(to_string(entry.reduction)) : shard);
    }
    Json described = {{"shape", type.shape}, {"dtype", to_string(type.dtype)}, {"placement", entries}};
    if (type.is_ragged()) described["ragged"] = {type.ragged.experts, type.ragged.choices};
    return memoized(layout_ids_, compact(described), [&] {
      layouts_.push_back(described);
      return count(layouts_) - 1;
    });
  }

  /// `operation` is the node's, or what it is for one piece of a ring.
  Json kernel(const Model& model, const Node& node, const Operation& operation, const ShardedBody& sharded) {
    Json steps = Json::array();
    for (int index = 0; index < count(operation.body.equations); ++index) {
      const Equation& equation = operation.body.equations[index];
      const ShardedBody::Entry& entry = sharded.values[index];
      steps.push_back({{"primitive", primitive_json(equation)},
                       {"operands", equation.operands},
                       {"layout", layout(equation.type, entry.made)},
                       {"filled_axes", axes_json(entry.filled_axes)},
                       {"reduced_axes", axes_json(entry.reduced_axes)}});
    }
    Json arguments = Json::object();
    for (const Argument& argument : operation.arguments)
      arguments[argument.name] = attribute_json(argument.value);
    const bool is_plain = &operation == node.operation.get() && is_plain_call(model, node, sharded);
    return {{"op", operation.name},
            {"arguments", arguments},
            {"is_view", operation.body.is_view()},
            {"accumulates", operation.accumulates},
            {"writes_in_place", !operation.writes.empty()},
            {"is_plain_call", is_plain},
            {"is_by_position", !is_plain && is_attention_by_position(model, node, sharded)},
            {"steps", steps},
            {"results", operation.body.results}};
  }

 private:
  std::vector<Json> layouts_;
  std::unordered_map<std::string, int> layout_ids_;
};

class ProgramWriter {
 public:
  explicit ProgramWriter(const Program& program) : program_(program), graph_(program.graph()) {}

  std::string write() {
    LineWriter out;
    out.add("format", "dtplan.program/1");
    out.add_list("mesh", program_.mesh.axis_count(), 1, [&](int axis) {
      return Json{{"name", program_.mesh.axes()[axis].name}, {"size", program_.mesh.size(axis)}};
    });
    out.add("microbatches", graph_.microbatches);
    if (program_.step->stages) out.add("pipeline", pipeline());
    if (!program_.pairing.empty()) {
      out.add_list("pairing", count(program_.pairing), 1, [&](int index) {
        const Program::Turn& turn = program_.pairing[index];
        return Json{{"begin", turn.begin}, {"end", turn.end}, {"is_behind", turn.is_behind}};
      });
    }
    out.add_list("inputs", count(graph_.inputs), 1, [&](int index) { return input(index); });
    std::map<std::string, Json> samples = sample_dims(program_.source_model(), program_.mesh);
    out.add_list("outputs", count(graph_.outputs), 1, [&](int index) {
      const GraphOutput& output = graph_.outputs[index];
      return Json{{"name", output.name},
                  {"gradient_of", index_or_null(output.gradient_of)},
                  {"updates", index_or_null(output.updates)},
                  {"samples", samples[output.name]}};
    });
    out.add_list("values", count(program_.values), 1, [&](int index) {
      const Program::Value& value = program_.values[index];
      return Json(writer_.layout(graph_.tensors[value.tensor].type, value.placement));
    });
    out.add_list("commands", count(program_.commands), 1, [&](int index) { return command(index); });
    out.add_list("kernels", count(kernels_), 1, [&](int index) { return kernels_[index]; });
    out.add_list("layouts", count(writer_.layouts()), 1, [&](int index) { return writer_.layouts()[index]; });
    if (!rings_.empty()) out.add_list("rings", count(rings_), 1, [&](int index) { return rings_[index]; });
    return out.finish() + "\n";
  }

 private:
  Json pipeline() const {
    const Stages& stages = *program_.step->stages;
    Json tasks = Json::array(), value_stages = Json::array();
    for (const Task& task : stages.timetable.order) tasks.push_back({task.segment(), task.microbatch});
    for (const Program::Value& value : program_.values)
      value_stages.push_back(stages.stage_of_tensor[value.tensor]);
    return {{"axis", program_.mesh.pipeline_axis().name},
            {"size", program_.mesh.pipeline_size()},
            {"rank_of_stage", stages.timetable.rank_of},
            {"tasks", tasks},
            {"stage_of_value", value_stages},
            {"original_input", stages.original_input},
            {"original_output", stages.original_output}};
  }

  Json input(int index) const {
    const GraphInput& input = graph_.inputs[index];
    const char* const held = input.kind == InputKind::microbatch_index ? "microbatch" : "state";
    return {{"name", graph_.label(input)}, {"kind", input.kind == InputKind::input ? "argument" : held}};
  }

  /// Its layouts are its own, since they have an entry for the pieces.
  Json ring(int begin) const {
    const Ring& ring = *program_.commands[begin].ring;
    KernelWriter writer;
    Json members = Json::array();
    for (int place = 0; place < ring.size(); ++place) {
      const Ring::Member& member = ring.members[place];
      const Program::Command& command = program_.commands[begin + place];
      if (const auto* op = command.as<Instruction::Op>()) {
        members.push_back(
            writer.kernel(program_.model(), graph_.nodes[op->node], *member.operation, member.sharded));
        members.back()["merges"] = member.merges;
      } else {
        const TensorType& type = graph_.tensors[program_.values[command.reads[0]].tensor].type;
        members.push_back({{"layout", writer.layout(type, member.piece())}});
      }
    }
    return {{"axes", axes_json(ring.axes)}, {"members", members}, {"layouts", writer.layouts()}};
  }

  Json command(int index) {
    const Program::Command& command = program_.commands[index];
    Json result = new_object();
    if (const auto* op = command.as<Instruction::Op>()) {
      const Node& node = graph_.nodes[op->node];
      result["kernel"] = memoized(kernel_ids_, command.sharded.get(), [&] {
        kernels_.push_back(writer_.kernel(program_.model(), node, *node.operation, *command.sharded));
        return count(kernels_) - 1;
      });
      result["stream"] = node.origin;
      result["name"] = graph_.tensors[node.outputs[0]].name;
    } else if (const auto* step = command.as<Instruction::Redistribution>()) {
      result["move"] = to_string(step->move.kind);
      result["axes"] = axes_json(step->move.axes);
      result["joins_bucket"] = command.joins_bucket;
      result["name"] = graph_.tensors[step->tensor].name;
    } else {
      const int output = command.as<Instruction::Output>()->index;
      result["output"] = output;
      result["name"] = graph_.outputs[output].name;
    }
    result["is_once"] = command.is_once;
    if (command.is_first) result["is_first"] = true;
    if (program_.step->stages) result["segment"] = command.segment;
    if (command.ring && command.ring_place == 0) {
      result["ring"] = memoized(ring_ids_, command.ring.get(), [&] {
        rings_.push_back(ring(index));
        return count(rings_) - 1;
      });
    }
    if (command.send) result["sends_to"] = command.send->to;
    result["reads"] = Json::array();
    for (const int value : command.reads) result["reads"].push_back(index_or_null(value));
    result["writes"] = command.writes;
    return result;
  }

  const Program& program_;
  const Graph& graph_;
  KernelWriter writer_;
  std::vector<Json> kernels_, rings_;
  std::unordered_map<const Ring*, int> ring_ids_;
  std::unordered_map<const ShardedBody*, int> kernel_ids_;
};

}  // namespace

std::string program_to_json(const Program& program) { return ProgramWriter(program).write(); }

std::string annotations_to_json(const Program& program) {
  const Graph& graph = program.graph();
  KernelWriter writer;
  LineWriter out;
  out.add("format", "dtplan.annotations/1");
  out.add_list("values", count(program.values), 1, [&](int index) {
    const Program::Value& value = program.values[index];
    const Tensor& tensor = graph.tensors[value.tensor];
    return Json::array({tensor.name, writer.layout(tensor.type, value.placement)});
  });
  out.add_list("layouts", count(writer.layouts()), 1, [&](int index) { return writer.layouts()[index]; });
  out.add_list("commands", count(program.commands), 1, [&](int index) {
    const Program::Command& command = program.commands[index];
    Json entry = {{"reads", command.reads}, {"writes", command.writes}};
    if (const auto* step = command.as<Instruction::Redistribution>())
      entry["move"] = to_string(step->move.kind);
    if (const auto* output = command.as<Instruction::Output>()) entry["output"] = output->index;
    return entry;
  });
  return out.finish() + "\n";
}

}  // namespace dtplan::io
