#include "planner/sharding/placement_text.h"

#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan {
namespace {

/// The value of a call's argument, whether written `name=value` or bare, without its quotes.
std::string_view argument_value(std::string_view argument, std::string_view name) {
  const std::vector<std::string_view> sides = split(argument, '=');
  std::string_view value = sides.size() == 2 && sides[0] == name ? sides[1] : argument;
  if (value.size() >= 2 && (value[0] == '\'' || value[0] == '"') && value.back() == value[0]) {
    value = value.substr(1, value.size() - 2);
  }
  return value;
}

std::optional<AxisPlacement> parse_shard(const std::vector<std::string_view>& arguments, const Shape& shape) {
  if (arguments.size() != 1 && arguments.size() != 3) return std::nullopt;
  const std::optional<int64_t> dim = parse_count(argument_value(arguments[0], "dim"));
  if (!dim) return std::nullopt;
  const int rank = count(shape);
  if (*dim < -rank || *dim >= rank) {
    throw InputError(
        "S({}) names a dim that shape {} lacks; {}", *dim, to_string(shape),
        rank == 0 ? "a scalar can only be R or partial" : fmt::format("name a dim below {}, or R", rank));
  }
  SubDim sub_dim = SubDim::whole(shape, wrap_dim(*dim, rank));
  if (arguments.size() == 1) return AxisPlacement::sharded(sub_dim);
  const std::optional<int64_t> period = parse_count(argument_value(arguments[1], "period"));
  const std::optional<int64_t> unit = parse_count(argument_value(arguments[2], "unit"));
  if (!period || !unit) return std::nullopt;
  if (*unit < 1 || *period < 1 || *period > sub_dim.period || *period % *unit != 0 ||
      sub_dim.period % *period != 0) {
    throw InputError("unit {} must divide period {}, which must divide the dim's size {}", *unit, *period,
                     sub_dim.period);
  }
  return AxisPlacement::sharded({sub_dim.dim, *period, *unit});
}

std::optional<AxisPlacement> parse_partial(const std::vector<std::string_view>& arguments, DType dtype) {
  if (arguments.size() > 1) return std::nullopt;
  const std::optional<Reduction> reduction =
      arguments.empty() ? Reduction{} : parse_reduction(argument_value(arguments[0], "reduce_op"));
  if (!reduction) return std::nullopt;
  if (!is_floating(dtype) && (reduction->kind == Reduction::avg || reduction->kind == Reduction::norm)) {
    throw InputError("P({}) needs a floating-point tensor, not {}; use P(sum)", to_string(*reduction),
                     to_string(dtype));
  }
  return AxisPlacement::pending(*reduction);
}

std::optional<AxisPlacement> parse_single(const std::vector<std::string_view>& arguments,
                                          const MeshAxis& axis) {
  const std::optional<int64_t> coordinate = arguments.size() == 1 ? parse_count(arguments[0]) : std::nullopt;
  if (!coordinate) return std::nullopt;
  if (*coordinate < 0 || *coordinate >= axis.size)
    throw InputError("mesh axis '{}' has no coordinate {}; name one below {}", axis.name, *coordinate,
                     axis.size);
  return AxisPlacement::only_at(static_cast<int>(*coordinate));
}

AxisPlacement parse_entry(const std::string& written, const TensorType& type, const MeshAxis& axis) {
  const std::string text = lowercase(trim(written));
  const size_t open = text.find('(');
  const std::string_view head = trim(std::string_view(text).substr(0, open));
  std::optional<AxisPlacement> entry;
  if (open == std::string::npos || text.back() == ')') {
    std::vector<std::string_view> arguments;
    if (open != std::string::npos)
      arguments = split(std::string_view(text).substr(open + 1, text.size() - open - 2), ',');
    if ((head == "r" || head == "replicate") && arguments.empty()) entry = AxisPlacement{};
    if (head == "s" || head == "shard") entry = parse_shard(arguments, type.shape);
    if (head == "at") entry = parse_single(arguments, axis);
    if (head == "p" || head == "partial") entry = parse_partial(arguments, type.dtype);
  }
  if (!entry) {
    throw InputError(
        "'{}' is not a placement; write R, S(dim), At(coordinate), or P(sum|avg|max|min|product|normN)",
        written);
  }
  return *entry;
}

Placement parse_entries(const PlacementText& text, const TensorType& type, const Mesh& mesh) {
  if (mesh.has_pipeline() && count(text) == mesh.axis_count() + 1) {
    PlacementText in_stage = text;
    in_stage.erase(in_stage.begin() + mesh.pipeline_position());
    if (parse_entry(text[mesh.pipeline_position()], type, mesh.pipeline_axis()).is_replicate())
      return parse_entries(in_stage, type, mesh);
    throw InputError(
        "placement {} is not R along {}, which holds a pipeline; give --pipeline none to shard along it",
        to_string(text), mesh.pipeline_axis().name);
  }
  if (count(text) != mesh.axis_count()) {
    throw InputError("placement {} has {} entries, but mesh {} has {} axes; give one entry an axis",
                     to_string(text), text.size(), to_string(mesh), mesh.whole().axis_count());
  }
  Placement placement;
  for (const std::string& entry : text)
    placement.push_back(parse_entry(entry, type, mesh.axes()[placement.size()]));
  return placement;
}

PlacementText format_entries(const Placement& placement, const Shape& shape) {
  PlacementText text;
  for (const AxisPlacement& entry : placement) {
    const SubDim& part = entry.sub_dim;
    if (entry.is_replicate()) {
      text.emplace_back("R");
    } else if (entry.is_single()) {
      text.push_back(fmt::format("At({})", entry.coordinate));
    } else if (entry.is_partial()) {
      text.push_back("P(" + to_string(entry.reduction) + ")");
    } else if (part == SubDim::whole(shape, part.dim)) {
      text.push_back("S(" + std::to_string(part.dim) + ")");
    } else {
      text.push_back(fmt::format("S({},period={},unit={})", part.dim, part.period, part.unit));
    }
  }
  return text;
}

}  // namespace

PlacementText split_placement(std::string_view text) {
  text = trim(text);
  if ((text.starts_with('[') && text.ends_with(']')) || (text.starts_with('(') && text.ends_with(')'))) {
    text = text.substr(1, text.size() - 2);
  }
  if (text.ends_with(',')) text.remove_suffix(1);  // As Python prints a tuple of one.
  const std::vector<std::string_view> entries = split(text, ',');
  return {entries.begin(), entries.end()};
}

Placement parse_placement(const PlacementText& text, const TensorType& type, const Mesh& mesh) {
  std::optional<Placement> placement = canonical(parse_entries(text, type, mesh), mesh);
  if (!placement) {
    throw InputError("two axes of {} split overlapping parts of one dim; make the parts equal or disjoint",
                     to_string(text));
  }
  for (AxisPlacement& entry : *placement) {
    // For bools, a sum is an "or" and a product an "and".
    if (!entry.is_partial() || can_be_partial(type.dtype, entry.reduction)) continue;
    entry.reduction.kind = entry.reduction.kind == Reduction::sum ? Reduction::max : Reduction::min;
  }
  return std::move(*placement);
}

PlacementText respell_placement(const PlacementText& text, const TensorType& type, const Mesh& mesh) {
  return format_entries(parse_entries(text, type, mesh), type.shape);
}

PlacementText format_placement(const Placement& placement, const Shape& shape, const Mesh& mesh) {
  // Each axis is written as a plain S(d) wherever that reads back as the same layout.
  if (const std::optional<Placement> plain = as_plain(placement, shape, mesh))
    return format_entries(*plain, shape);
  Placement simplest = placement;
  for (int axis = 0; axis < count(placement); ++axis) {
    if (!placement[axis].is_shard()) continue;
    Placement simpler = simplest;
    simpler[axis].sub_dim = SubDim::whole(shape, placement[axis].sub_dim.dim);
    if (canonical(simpler, mesh) == placement) simplest = std::move(simpler);
  }
  return format_entries(simplest, shape);
}

std::string to_string(const PlacementText& text) { return "[" + join(text, ", ") + "]"; }

}  // namespace dtplan
