#include "runtime/gpu/codegen/evaluator.h"

#include <algorithm>

#include "runtime/gpu/codegen/formulas.h"
#include "runtime/gpu/codegen/fusion.h"

namespace dtplan::runtime::gpu {
namespace {

using Variable = KernelText::Variable;

Position broadcast_from(const Position& position, const Shape& shape) {
  Position source(position.end() - std::ssize(shape), position.end());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) source[dim] = 0;
  }
  return source;
}

bool has_lanes(const Index& index) { return index.variation() == Index::with_lane; }

}  // namespace

std::string combiner_text(Reduction::Kind kind, DType dtype) {
  return fmt::format("[]({0} a, {0} b) {{ return {1}; }}", type_name(dtype),
                     map_text(function_of(kind), dtype, {"a", "b"}));
}

void Evaluator::over_row(const std::function<void(const Index&, const std::string&)>& visit) {
  const auto column = [&](const std::string& pack) {
    return Index::variable(pack, rows_.packs, Index::with_thread) * text_.lanes() +
           Index::lane(text_.lanes());
  };
  if (rows_.threads == kMaxRowThreads) {
    const std::string pack = text_.new_name();
    text_.open_scope();
    visit(column(pack), "true");
    text_.close_scope(fmt::format("_Pragma(\"unroll 2\") for (Index {0} = member; {0} < {1}; {0} += {2})",
                                  pack, rows_.packs, kMaxRowThreads));
    return;
  }
  for (int64_t first = 0; first < rows_.packs; first += rows_.threads) {
    const std::string pack = fmt::format("(member + {})", first);
    const std::string is_inside = fmt::format("{} < {}", pack, rows_.packs);
    if (first + rows_.threads <= rows_.packs) {
      visit(column(pack), "true");
    } else {
      visit(column(fmt::format("({} ? {} : 0)", is_inside, pack)), is_inside);
    }
  }
}

Variable Evaluator::value_at(const Lazy& lazy, const Position& position) {
  constexpr int kMaxRepeats = 48;  // Reading one value at many places can grow a kernel exponentially.
  text_.note_size(lazy->elements());
  if (const auto* stored = lazy->as<Stored>()) return compute(*stored, lazy, position);
  std::string key = fmt::format("{}", static_cast<const void*>(lazy.get()));
  for (const Index& index : position) key += "," + index.text();
  if (const Variable* known = text_.recall(key)) return *known;
  if (++repeats_[lazy.get()] > kMaxRepeats && !lazy->operands.empty()) throw Unfusable{lazy};
  const auto write = [&] {
    return text_.remember(
        key, std::visit([&](const auto& form) { return compute(form, lazy, position); }, lazy->form));
  };
  return lazy->as<Fold>() != nullptr && is_row_fold(*lazy, position) ? text_.at_top(write) : write();
}

bool Evaluator::is_row_fold(const Expression& fold, const Position& position) const {
  return rows_.fold && fold.as<Fold>()->is_cooperative && fold.elements() == rows_.fold->elements() &&
         fold_length(fold) == fold_length(*rows_.fold) &&
         std::ranges::all_of(position,
                             [](const Index& index) { return index.variation() == Index::with_row; });
}

Variable Evaluator::compute(const Fold& fold, const Lazy& lazy, const Position& position) {
  const DType dtype = lazy->type.dtype;
  const int64_t length = fold_length(*lazy);
  const bool is_shared = is_row_fold(*lazy, position);
  if (!is_shared && length > kShortFold && (lazy != root_ || rows_.fold)) throw Unfusable{lazy};
  Variable total =
      text_.define(dtype, constant_text(fold.identity, dtype), std::ranges::any_of(position, has_lanes));
  const auto take_in = [&](const Index& column, const std::string& is_inside) {
    Position source = position;
    source.push_back(column);
    const Variable element = value_at(lazy->operands[0], source);
    text_.line(fmt::format("if ({}) {} = {};", is_inside, total.text,
                           map_text(function_of(fold.kind), dtype, {total.text, element.text})),
               total.has_lanes || has_lanes(column));
  };
  if (is_shared) {
    over_row(take_in);
    return text_.define(
        dtype,
        fmt::format("across_row<{}>({}, {})", rows_.threads, total.text, combiner_text(fold.kind, dtype)),
        false);
  }
  const std::string step = text_.new_name();
  text_.open_scope();
  take_in(Index::variable(step, length, Index::with_thread), "true");
  text_.close_scope(fmt::format("_Pragma(\"unroll 8\") for (Index {0} = 0; {0} < {1}; ++{0})", step, length));
  return total;
}

Variable Evaluator::elementwise(const Lazy& lazy, const Position& position, const Formula& formula) {
  std::vector<std::string> elements;
  bool any_lanes = false;
  for (const Lazy& operand : lazy->operands) {
    const Variable element = value_at(operand, broadcast_from(position, operand->shape()));
    elements.push_back(element.text);
    any_lanes = any_lanes || element.has_lanes;
  }
  return text_.define(lazy->type.dtype, formula(elements), any_lanes);
}

Variable Evaluator::compute(const prim::Map& map, const Lazy& lazy, const Position& position) {
  needs_special_ = needs_special_ || is_special(map.function);
  return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
    return map_text(map.function, lazy->operands.back()->type.dtype, elements);
  });
}

Variable Evaluator::compute(const prim::Cast& /*cast*/, const Lazy& lazy, const Position& position) {
  return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
    return cast_text(elements[0], lazy->operands[0]->type.dtype, lazy->type.dtype);
  });
}

Variable Evaluator::compute(const prim::Bitcast& /*bitcast*/, const Lazy& lazy, const Position& position) {
  return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
    return fmt::format("same_bits<{}>({})", type_name(lazy->type.dtype), elements[0]);
  });
}

Variable Evaluator::compute(const Uniform& /*uniform*/, const Lazy& lazy, const Position& position) {
  return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
    return fmt::format("uniform({}, {}, {})", elements[0], elements[1], elements[2]);
  });
}

Variable Evaluator::compute(const Locate& locate, const Lazy& lazy, const Position& position) {
  if (fault_.empty()) fault_ = text_.add_output(DType::int64);
  return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
    std::string steps;
    for (size_t level = 0; level < locate.held.counts.size(); ++level)
      steps += fmt::format("descend(rest, local, {}, {}); ", locate.held.counts[level],
                           locate.held.strides[level]);
    return fmt::format(
        "[&](int64_t index) -> int64_t {{ if (index < -{0} || index >= {0}) {{ report({1}, index, {0}); "
        "return -1; }} "
        "int64_t rest = (index < 0 ? index + {0} : index) - {2}, local = 0; {3}return rest < 0 ? -1 : "
        "local; }}({4})",
        locate.size, fault_, locate.held.start, steps, elements[0]);
  });
}

Variable Evaluator::compute(const prim::Constant& constant, const Lazy& lazy, const Position& /*position*/) {
  return text_.define(lazy->type.dtype, constant_text(constant, lazy->type.dtype), false);
}

Variable Evaluator::compute(const Sequence& sequence, const Lazy& /*lazy*/, const Position& position) {
  const auto& [start, counts, strides] = sequence.numbers;
  const Index number = offset_of(position_in(counts, position[0]), strides);
  text_.note_size(number.largest());
  return text_.define(DType::int64, fmt::format("int64_t({}) + {}", number.text(), start), has_lanes(number));
}

Variable Evaluator::compute(const prim::Gather& gather, const Lazy& lazy, const Position& position) {
  const Lazy& table = lazy->operands[0];
  Position source;
  Variable is_held{"true"};
  for (size_t dim = 0, operand = 1; dim < gather.addressing.size(); ++dim) {
    if (gather.addressing[dim] != prim::kIndexed) {
      source.push_back(position[gather.addressing[dim]]);
      continue;
    }
    const Lazy& indices = lazy->operands[operand++];
    const Variable index = value_at(indices, broadcast_from(position, indices->shape()));
    is_held = {fmt::format("{} && {} >= 0", is_held.text, index.text), is_held.has_lanes || index.has_lanes};
    source.push_back(Index::variable(fmt::format("Index({0} < 0 ? 0 : {0})", index.text), table->shape()[dim],
                                     index.has_lanes ? Index::with_lane : Index::with_thread));
  }
  const Variable found = value_at(table, source);
  return text_.define(lazy->type.dtype,
                      fmt::format("{} ? {} : {}{{}}", is_held.text, found.text, type_name(lazy->type.dtype)),
                      is_held.has_lanes || found.has_lanes);
}

Variable Evaluator::compute(const prim::Reshape& /*reshape*/, const Lazy& lazy, const Position& position) {
  const Lazy& source = lazy->operands[0];
  return value_at(source, position_in(source->shape(), offset_of(position, strides_of(lazy->shape()))));
}

Variable Evaluator::compute(const prim::Transpose& transpose, const Lazy& lazy, const Position& position) {
  Position source(position.size());
  for (size_t dim = 0; dim < source.size(); ++dim) source[transpose.order[dim]] = position[dim];
  return value_at(lazy->operands[0], source);
}

Variable Evaluator::compute(const prim::Broadcast& /*broadcast*/, const Lazy& lazy,
                            const Position& position) {
  return value_at(lazy->operands[0], broadcast_from(position, lazy->operands[0]->shape()));
}

Variable Evaluator::compute(const prim::Slice& slice, const Lazy& lazy, Position position) {
  position[slice.dim] = position[slice.dim] * slice.step + slice.start;
  return value_at(lazy->operands[0], position);
}

Variable Evaluator::compute(const Stored& stored, const Lazy& lazy, const Position& position) {
  return text_.load({stored.place, lazy->type.dtype}, offset_of(position, stored.strides));
}

Variable Evaluator::compute(const Deferred& /*deferred*/, const Lazy& lazy, const Position& /*position*/) {
  throw Unfusable{lazy};
}

}  // namespace dtplan::runtime::gpu
