// Takes seeded random graphs, meshes and pins through plan, verify and run: random_plans FIRST_SEED CASES.
#include <spdlog/spdlog.h>

#include <random>

#include "planner/base/text.h"
#include "planner/ops/graph_builder.h"
#include "planner/plan/verify.h"
#include "planner/search/planner.h"
#include "planner/step/passes/backward.h"
#include "planner/step/passes/microbatches.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"

namespace {

using namespace dtplan;

/// An operator, and how each argument is drawn: see CaseMaker::draw(). A call that is refused is dropped.
constexpr std::array kCalls = {"matmul self:x other:w",
                               "matmul self:x other:w",
                               "matmul self:x other:y",
                               "linear input:x weight:v",
                               "add self:x other:y",
                               "mul self:x other:y",
                               "mul self:x other:x",
                               "sub self:y other:x",
                               "add_ self:x other:n",
                               "mul self:x other:p",
                               "maximum self:x other:p",
                               "tanh self:x",
                               "gelu self:x",
                               "sigmoid self:y",
                               "sin self:x",
                               "_softmax self:x dim:d",
                               "_log_softmax self:x dim:d",
                               "sum self:x dim:d keepdim:b",
                               "mean self:x dim:d keepdim:b",
                               "amax self:x dim:d keepdim:b",
                               "logsumexp self:x dim:d keepdim:b",
                               "cumsum self:x dim:d",
                               "transpose self:x dim0:d dim1:d",
                               "reshape self:x shape:s",
                               "reshape self:x shape:s",
                               "unsqueeze self:x dim:d",
                               "flatten self:x start_dim:d",
                               "slice self:x dim:d start:n end:n",
                               "select self:x dim:d index:n",
                               "cat tensors:l dim:d",
                               "stack tensors:l dim:d",
                               "flip self:x dims:d",
                               "roll self:x shifts:n dims:d",
                               "tril self:x",
                               "embedding weight:x indices:i",
                               "index_select self:x dim:d index:i",
                               "scaled_dot_product_attention query:x key:y value:y is_causal:b"};

class CaseMaker {
 public:
  explicit CaseMaker(uint64_t seed) : engine_(seed) {}

  int below(int bound) { return static_cast<int>(engine_() % bound); }

  Mesh mesh() {
    std::vector<MeshAxis> axes = {{"dp", 2 + below(3)}};
    if (below(3) > 0) axes.push_back({"tp", 1 + below(3)});
    if (axes[0].size == 2 && below(4) == 0) axes.insert(axes.begin(), {"outer", 2});
    return Mesh(axes);
  }

  Model model(const Mesh& mesh, bool trains) {
    Shape shape(2 + below(2));
    for (int64_t& each : shape) each = size();
    if (below(2) == 0) shape[0] = 2 * (1 + below(3));  // For micro-batches.
    made_ = {input(shape, InputKind::input)};
    add_call("mul self:x other:p");
    for (const int ops = 3 + below(8); count(made_) < ops;) add_call(kCalls[below(count(kCalls))]);
    if (trains) {
      // Weighted, since the plain sum of a softmax has no gradient but rounding.
      for (const char* call : {"mul self:x other:p", "mul self:x other:q", "sum self:x"}) add_call(call);
    }
    std::vector<TensorId> outputs = {made_.back()};
    if (!trains && below(2) == 0) outputs.push_back(made_[below(count(made_) - 1)]);
    Model result{with_inputs_first(outputs)};
    for (int pins = below(4); pins > 0; --pins) {
      const Tensor& tensor = result.graph.tensors[below(count(result.graph.tensors))];
      result.pin(tensor.name + "=" + placement(tensor.type, mesh));
    }
    if (trains) add_backward_pass(result);
    return result;
  }

 private:
  int64_t size() { return 1 + below(6); }
  std::string name() const { return fmt::format("t{}", builder_.graph().tensors.size()); }
  TensorId input(const Shape& shape, InputKind kind, DType dtype = DType::float64) {
    return builder_.add_input(name(), {shape, dtype}, kind);
  }

  std::string placement(const TensorType& type, const Mesh& mesh) {
    constexpr std::array kPartials = {"P(sum)", "P(avg)", "P(max)"};
    const char* partial = kPartials[below(count(kPartials))];
    std::vector<std::string> entries;
    for (int axis = 0; axis < mesh.axis_count(); ++axis) {
      const int kind = below(5);
      entries.emplace_back(kind == 0 && is_floating(type.dtype) ? partial : "R");
      if (kind > 1 && type.rank() > 0) entries.back() = fmt::format("S({})", below(type.rank()));
    }
    return join(entries, ",");
  }

  Attribute draw(char kind) {
    const Shape shape = builder_.graph().tensors[made_.back()].type.shape;
    const int64_t last = shape.empty() ? 1 : shape.back();
    const auto any = [&] { return Attribute{Slot{made_[below(count(made_))]}}; };
    switch (kind) {
      case 'x':
        return {Slot{made_.back()}};
      case 'y':
        return any();
      case 'l':
        return {Attribute::List{{Slot{made_.back()}}, any()}};
      case 'w':
        return {Slot{input({last, size()}, InputKind::parameter)}};
      case 'v':
        return {Slot{input({size(), last}, InputKind::parameter)}};
      case 'p':
        return {Slot{input({last}, InputKind::parameter)}};
      case 'q':
        return {Slot{input(shape, InputKind::input)}};
      case 'i':
        return {Slot{input({element_count(shape) == 0 ? 0 : size()}, InputKind::input, DType::int64)}};
      case 'd':
        return {int64_t{below(count(shape) + 1) - 1}};
      case 'n':
        return {int64_t{below(7) - 2}};
      case 'b':
        return {below(2) == 0};
      default:
        return {Attribute::List{{size()}, {int64_t{-1}}, {int64_t{1 + below(2)}}}};
    }
  }

  void add_call(std::string_view call) {
    const std::vector<std::string_view> words = split(call, ' ');
    NodeSpec spec{std::string(words[0]), {}, {}};
    for (size_t word = 1; word < words.size(); ++word)
      spec.arguments.push_back({std::string(split(words[word], ':')[0]), draw(words[word].back())});
    spec.results = {{name()}};
    try {
      builder_.add_node(spec);
      specs_.push_back(spec);
      made_.push_back(builder_.graph().find(spec.results[0].name));
    } catch (const InputError& error) {
      spdlog::debug("dropped {}: {}", call, error.what());
    }
  }

  /// A graph's inputs must have the first ids, and these were made as they were needed.
  Graph with_inputs_first(const std::vector<TensorId>& outputs) {
    const Graph& draft = builder_.graph();
    GraphBuilder clean;
    const auto same = [&](TensorId tensor) { return clean.graph().find(draft.tensors[tensor].name); };
    for (const GraphInput& given : draft.inputs)
      clean.add_input(draft.tensors[given.tensor].name, draft.tensors[given.tensor].type, given.kind);
    for (NodeSpec& spec : specs_) {
      for (Argument& argument : spec.arguments)
        for_each_slot(argument.value, [&](int& slot) { slot = same(slot); });
      clean.add_node(spec);
    }
    for (const TensorId output : outputs) clean.add_output({same(output)});
    return clean.finish();
  }

  std::mt19937_64 engine_;
  GraphBuilder builder_;
  std::vector<NodeSpec> specs_;
  std::vector<TensorId> made_;
};

void prove(const PlannedProgram& planned, uint64_t seed) {
  const Program program = verify(planned.plan);
  const RunReport report =
      runtime::prove(program, runtime::gather_inputs(planned.plan, {}, {}, seed), {}, seed);
  if (!report.ok()) throw Rejection("{}", join(report.failures, "; "));
}

/// The first count from `wanted` down into which the graph's batch can be split.
int possible_microbatches(const Model& model, int wanted) {
  for (; wanted > 1; --wanted) {
    try {
      one_microbatch(model, wanted);
      break;
    } catch (const InputError& error) {
      spdlog::debug("{}", error.what());
    }
  }
  return wanted;
}

struct Tally {
  int64_t collectives = 0;
  int with_microbatches = 0;
};

void try_case(uint64_t seed, Tally& tally) {
  constexpr std::array kStrategies = {"auto", "auto", "auto", "random", "random", "eager", "fsdp", "fsdp+tp"};
  CaseMaker maker(seed);
  const Mesh mesh = maker.mesh();
  const bool trains = maker.below(2) == 0;
  const Model model = maker.model(mesh, trains);
  PlanOptions options;
  options.strategy = kStrategies[maker.below(count(kStrategies))];
  options.seed = seed;
  if (trains) {
    options.recipes.optimizer = static_cast<Optimizer>(maker.below(3));
    options.is_optimizer_outside = maker.below(4) == 0;
    options.recipes.recompute = static_cast<Recompute>(maker.below(4));
  }
  options.recipes.microbatches = possible_microbatches(model, 1 + maker.below(4));
  options.recipes.is_fused = maker.below(4) == 0;
  options.threads = 1 + maker.below(2);
  for (int node = 0; node < count(model.graph.nodes); ++node) spdlog::debug("{}", model.graph.describe(node));
  const PlannedProgram planned = make_plan(model, mesh, options);
  prove(planned, seed);
  tally.collectives += planned.plan.summary.collectives;
  tally.with_microbatches += planned.plan.recipe().microbatches > 1 ? 1 : 0;
  if (options.strategy != "auto") return;

  options.memory_limit = planned.plan.summary.tensor_bytes() * 3 / 4;
  std::optional<PlannedProgram> tight;
  try {
    tight = make_plan(model, mesh, options);
  } catch (const Rejection& nothing_fits) {
    spdlog::debug("{}", nothing_fits.what());
  }
  if (tight) prove(*tight, seed);
}

}  // namespace

int main(int argc, char** argv) {
  const int64_t first = argc == 3 ? parse_integer(argv[1]).value_or(0) : 0;
  const int64_t cases = argc == 3 ? parse_integer(argv[2]).value_or(0) : 0;
  if (cases < 1) {
    fmt::print(stderr, "usage: random_plans FIRST_SEED CASES; a single case shows its ops\n");
    return 2;
  }
  spdlog::set_level(cases == 1 ? spdlog::level::debug : spdlog::level::err);
  int failed = 0;
  Tally tally;
  for (int64_t seed = first; seed < first + cases; ++seed) {
    try {
      try_case(seed, tally);
    } catch (const std::exception& error) {
      fmt::print(stderr, "seed {}: {}\n", seed, error.what());
      ++failed;
    }
  }
  fmt::print("{} random plans, {} in micro-batches, with {} collectives: {} failed\n", cases,
             tally.with_microbatches, tally.collectives, failed);
  return failed == 0 ? 0 : 1;
}
