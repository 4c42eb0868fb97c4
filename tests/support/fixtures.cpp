#include "tests/support/fixtures.h"

#include <cstdlib>

#include "planner/base/text.h"
#include "planner/io/documents.h"
#include "planner/io/graphs/graph_json.h"
#include "planner/ops/graph_builder.h"
#include "runtime/check/inputs.h"
#include "runtime/check/proof.h"

namespace dtplan::test {

std::filesystem::path source_path(const std::string& relative) {
  const char* moved = std::getenv("DTPLAN_SOURCE_DIR");  // For tests that were built on another machine.
  return std::filesystem::path(moved != nullptr ? moved : DTPLAN_SOURCE_DIR) / relative;
}

Model model_from(const std::string& json) { return io::model_from_json(io::Field(io::parse_json(json))); }

Model example_model(const std::string& name) {
  return std::get<Model>(io::open_document(source_path("examples/" + name)).contents);
}

PlannedProgram plan_on(Model model, const std::string& mesh, const std::string& strategy, uint64_t seed) {
  PlanOptions options;
  options.strategy = strategy;
  options.seed = seed;
  return make_plan(std::move(model), Mesh::parse(mesh), options);
}

int64_t least_memory_in(const std::function<void()>& planning) {
  try {
    planning();
  } catch (const OutOfMemory& refusal) {
    return refusal.least_bytes();
  }
  throw std::logic_error("a plan fitted where none should");
}

PlannedProgram across_microbatches(Plan plan) {
  plan.holds_weights = plan.pairs_microbatches = true;
  plan.memory_limit.reset();
  plan.fits_gpu = false;
  Program program = lower(plan);
  record_program(program, 0, plan);
  return {std::move(plan), std::move(program)};
}

RunReport run(const PlannedProgram& planned) {
  return runtime::prove(planned.program, runtime::gather_inputs(planned.plan, {}, {}, 1), {}, 1);
}

std::string collectives_of(const PlannedProgram& planned) {
  std::vector<std::string> found;
  for (const Program::Command& command : planned.program.commands) {
    for (const Program::Collective& collective : command.collectives) {
      found.push_back(fmt::format("{}:{}", to_string(collective.move.kind),
                                  join(planned.plan.mesh.names(collective.move.axes), ",")));
    }
  }
  return join(found, " ");
}

Model random_model(Dice& dice, int ops) {
  GraphBuilder builder;
  const Graph& graph = builder.graph();
  const auto name = [&] { return fmt::format("t{}", graph.tensors.size()); };
  const auto input = [&](const Shape& shape, InputKind kind) {
    return builder.add_input(name(), {shape, DType::float64}, kind);
  };
  const auto add = [&](const std::string& op, std::vector<Argument> arguments) {
    builder.add_node({op, std::move(arguments), {{name()}}});
    return count(graph.tensors) - 1;
  };
  const auto tensor = [](TensorId id) { return Attribute{Slot{id}}; };
  const auto integers = [](int64_t a, int64_t b) { return Attribute{Attribute::List{{a}, {b}}}; };
  const auto size = [&] { return static_cast<int64_t>(dice.between(2, 8)); };

  std::vector<TensorId> made = {input({size(), size()}, InputKind::input)};
  for (int op = 0; op < ops; ++op) {
    const TensorId x = made.back();
    const Shape shape = graph.tensors[x].type.shape;
    std::vector<TensorId> alike = made;
    std::erase_if(alike, [&](TensorId id) { return graph.tensors[id].type.shape != shape; });
    const Attribute dim{static_cast<int64_t>(dice.below(2))};
    switch (dice.below(9)) {
      case 0:
      case 1:
        made.push_back(add(
            "mm", {{"self", tensor(x)}, {"mat2", tensor(input({shape[1], size()}, InputKind::parameter))}}));
        break;
      case 2:
        made.push_back(add(dice.below(2) == 0 ? "add" : "mul",
                           {{"self", tensor(x)}, {"other", tensor(dice.among(alike))}}));
        break;
      case 3:
        made.push_back(add("tanh", {{"self", tensor(x)}}));
        break;
      case 4:
        made.push_back(add("_softmax", {{"self", tensor(x)}, {"dim", dim}}));
        break;
      case 5:
        made.push_back(
            add("sub",
                {{"self", tensor(x)},
                 {"other", tensor(add("mean", {{"self", tensor(x)}, {"dim", dim}, {"keepdim", {true}}}))}}));
        break;
      case 6:
        made.push_back(add("t", {{"self", tensor(x)}}));
        break;
      case 7:
        made.push_back(
            add("view", {{"self", tensor(x)},
                         {"size", shape[0] % 2 == 0 ? integers(-1, 2 * shape[1]) : integers(shape[1], -1)}}));
        break;
      default:
        made.push_back(
            add("cat", {{"tensors", {Attribute::List{tensor(x), tensor(dice.among(alike))}}}, {"dim", dim}}));
    }
  }
  builder.add_output({made.back()});
  if (dice.below(2) == 0) builder.add_output({dice.among(made)});
  return {builder.finish()};
}

ScratchFolder::ScratchFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "dtplan-test-XXXXXX").string();
  if (::mkdtemp(pattern.data()) == nullptr) throw MachineError("cannot make a scratch folder");
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path ScratchFolder::write(const std::string& name, const std::string& contents) const {
  io::write_atomically(path_ / name, contents);
  return path_ / name;
}

}  // namespace dtplan::test
