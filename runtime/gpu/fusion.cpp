#include "runtime/gpu/fusion.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <stdexcept>

#include "runtime/gpu/formulas.h"
#include "runtime/gpu/kernel_text.h"

namespace dtplan::runtime::gpu {
namespace {

using Variable = KernelText::Variable;

/// Calls `visit` once on each expression, readers first, until it returns true.
template <class Visit>
bool search(const Lazy& value, std::set<const Expression*>& seen, Visit&& visit) {
  return seen.insert(value.get()).second &&
         (visit(value) || std::ranges::any_of(value->operands, [&](const Lazy& operand) {
            return search(operand, seen, visit);
          }));
}

/// Enough for 16-byte accesses to the narrowest of the large tensors, if that divides `length`.
int lanes_for(const std::vector<Assignment>& assignments, int64_t length) {
  int narrowest = 8;
  std::set<const Expression*> seen;
  for (const Assignment& assignment : assignments) {
    if (assignment.offsets) return 1;  // Neighbouring threads' atomics then fall in one line.
    if (assignment.value->elements() >= length)
      narrowest = std::min(narrowest, size_of(assignment.value->type.dtype));
    search(assignment.value, seen, [&](const Lazy& value) {
      if (value->as<Stored>() != nullptr && value->elements() >= length)
        narrowest = std::min(narrowest, size_of(value->type.dtype));
      return false;
    });
  }
  int lanes = std::min(8, 16 / narrowest);
  while (length % lanes != 0) lanes /= 2;
  return lanes;
}

/// A tensor that lies in memory along another dim than the last.
struct Crossing {
  Place place;
  int dim;
};

/// One that `value` reads element by element, and in whole packs.
std::optional<Crossing> crossing_of(const Lazy& value, const Shape& shape, int lanes) {
  constexpr int kDeepest = 4;  // Its kernel is `lanes` times as long.
  if (lanes == 1 || value->shape() != shape || shape.back() % lanes != 0 || value->depth > kDeepest)
    return std::nullopt;
  if (const auto* stored = value->as<Stored>()) {
    const bool is_aligned = stored->place.offset % (lanes * size_of(value->type.dtype)) == 0;
    for (int dim = 0; dim + 1 < count(shape) && is_aligned && stored->strides.back() > 1; ++dim) {
      if (stored->strides[dim] == 1 && shape[dim] % lanes == 0) return Crossing{stored->place, dim};
    }
  } else if (value->as<prim::Map>() != nullptr || value->as<prim::Cast>() != nullptr) {
    for (const Lazy& operand : value->operands) {
      if (const std::optional<Crossing> found = crossing_of(operand, shape, lanes)) return found;
    }
  }
  return std::nullopt;
}

Position broadcast_from(const Position& position, const Shape& shape) {
  Position source(position.end() - std::ssize(shape), position.end());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) source[dim] = 0;
  }
  return source;
}

bool has_lanes(const Index& index) { return index.variation() == Index::with_lane; }

std::string combiner_text(Reduction::Kind kind, DType dtype) {
  return fmt::format("[]({0} a, {0} b) {{ return {1}; }}", type_name(dtype),
                     map_text(function_of(kind), dtype, {"a", "b"}));
}

/// With a leading fold, some threads share each of its rows, and pass over the row once a fold and once to
/// write; a short row stays in registers meanwhile. Without one, each thread has its own elements.
class Fusion {
 public:
  explicit Fusion(const std::vector<Assignment>& assignments)
      : assignments_(assignments),
        fold_(leading_fold(assignments[0].value)),
        elements_(assignments[0].value->elements()),
        length_(fold_ ? fold_length(*fold_) : elements_),
        text_(lanes_for(assignments, length_)),
        packs_(length_ / text_.lanes()) {
    for (const Assignment& assignment : assignments)
      outputs_.push_back(text_.add_output(assignment.value->type.dtype));
  }

  FusedKernel write() {
    const auto [blocks, threads] = fold_ ? write_by_rows() : write_by_elements();
    if (blocks > INT32_MAX) throw MachineError("a shard of {} elements is too large for a GPU", elements_);
    text_.note_size(blocks * threads);
    FusedKernel fused{{text_.finish(), blocks, threads, needs_special_}, {}, !fault_.empty()};
    for (const KernelText::Pointer& input : text_.inputs()) fused.inputs.push_back(input.place);
    return fused;
  }

 private:
  static constexpr int kMostPacksInRegisters = 4;

  std::pair<int64_t, int> write_by_elements() {
    constexpr int kThreads = 256;
    text_.line(fmt::format("const Index pack = Index(block_index()) * {} + thread_index();", kThreads));
    const int lanes = text_.lanes();
    const std::optional<Crossing> crossing =
        crossing_of(assignments_[0].value, assignments_[0].value->shape(), lanes);
    const int64_t threads = crossing ? packs_ / lanes : packs_;
    text_.line(fmt::format("if (pack >= {}) return;", threads));
    const Index pack = Index::variable("pack", threads, Index::with_thread);
    if (crossing) {
      write_squares(*crossing, pack);
    } else {
      assign_all(elements_, pack * lanes + Index::lane(lanes), "true");
    }
    return {ceil_div(threads, kThreads), kThreads};
  }

  /// A thread transposes a square in its registers, and a warp's squares make whole lines both ways.
  void write_squares(const Crossing& crossing, const Index& square) {
    const int lanes = text_.lanes();
    const Shape& shape = assignments_[0].value->shape();
    const int dim = crossing.dim;
    const int64_t down = std::gcd(shape[dim] / lanes, 8);
    const int64_t along = std::gcd(shape.back() / lanes, 32);
    Shape tiled = shape;
    tiled[dim] /= lanes * down;
    tiled.back() /= lanes * along;
    tiled.insert(tiled.end(), {along, down});
    const Position digits = position_in(tiled, square);
    Position corner(digits.begin(), digits.end() - 2);
    corner[dim] = (corner[dim] * down + digits.back()) * lanes;
    corner.back() = (corner.back() * along + digits.end()[-2]) * lanes + Index::lane(lanes);
    text_.read_across(crossing.place);
    const Shape strides = strides_of(shape);
    for (int row = 0; row < lanes; ++row)
      assign_all(elements_, offset_of(corner, strides) + row * strides[dim], "true");
  }

  std::pair<int64_t, int> write_by_rows() {
    const int64_t rows = fold_->elements();
    if (elements_ != rows && elements_ != rows * length_) throw Unfusable{fold_};
    row_threads_ = static_cast<int>(std::min<uint64_t>(
        1024, std::bit_ceil<uint64_t>(ceil_div(packs_, packs_ <= 32 ? 1 : kMostPacksInRegisters))));
    const int rows_a_block = row_threads_ > 32 ? 1 : 128 / row_threads_;
    // Threads past the last row repeat it, so that every thread of a warp reaches each shuffle.
    text_.line(fmt::format("const Index any_row = Index(block_index()) * {} + thread_index() / {};",
                           rows_a_block, row_threads_));
    text_.line(fmt::format("const Index row = any_row < {0} ? any_row : {0} - 1;", rows));
    text_.line(fmt::format("const Index member = thread_index() % {};", row_threads_));
    const Index row = Index::variable("row", rows, Index::with_row);
    const std::string is_row = fmt::format("any_row < {}", rows);
    if (elements_ != rows) {
      over_row([&](const Index& column, const std::string& is_inside) {
        assign_all(elements_, row * length_ + column, is_row + " && " + is_inside);
      });
    }
    assign_all(rows, row, is_row + " && member == 0");
    return {ceil_div(rows, rows_a_block), rows_a_block * row_threads_};
  }

  /// Calls `visit` with each of this thread's columns, and with the condition that it is not past the end.
  void over_row(const std::function<void(const Index&, const std::string&)>& visit) {
    const auto column = [&](const std::string& pack) {
      return Index::variable(pack, packs_, Index::with_thread) * text_.lanes() + Index::lane(text_.lanes());
    };
    if (row_threads_ == 1024) {
      const std::string pack = text_.new_name();
      text_.open_scope();
      visit(column(pack), "true");
      text_.close_scope(fmt::format("_Pragma(\"unroll 2\") for (Index {0} = member; {0} < {1}; {0} += 1024)",
                                    pack, packs_));
      return;
    }
    for (int64_t first = 0; first < packs_; first += row_threads_) {
      const std::string pack = fmt::format("(member + {})", first);
      const std::string is_inside = fmt::format("{} < {}", pack, packs_);
      if (first + row_threads_ <= packs_) {
        visit(column(pack), "true");
      } else {
        visit(column(fmt::format("({} ? {} : 0)", is_inside, pack)), is_inside);
      }
    }
  }

  void assign_all(int64_t elements, const Index& flat, const std::string& condition) {
    for (size_t index = 0; index < assignments_.size(); ++index) {
      const auto& [lazy, target, offsets, combine] = assignments_[index];
      if (lazy->elements() != elements) continue;
      const Position position = position_in(lazy->shape(), flat);
      const Variable value = value_at(lazy, position);
      const DType dtype = lazy->type.dtype;
      const std::string& to = outputs_[index];
      if (!offsets) {
        text_.store(to, {target.place, dtype}, offset_of(position, target.strides), value, condition);
        continue;
      }
      const std::string offset = value_at(offsets, position).text;
      std::string action =
          fmt::format("store({}, {}, Pack<{}, 1>{{{{{}}}}})", to, offset, type_name(dtype), value.text);
      if (combine == Reduction::sum) {
        action = fmt::format("add_to({}, {}, {})", to, offset, value.text);
      } else if (combine) {
        action =
            fmt::format("update({}, {}, {}, {})", to, offset, value.text, combiner_text(*combine, dtype));
      }
      text_.line(fmt::format("if ({} && {} >= 0) {};", condition, offset, action));
    }
  }

  Variable value_at(const Lazy& lazy, const Position& position) {
    constexpr int kMostRepeats = 48;  // Reading one value at many places can grow a kernel exponentially.
    text_.note_size(lazy->elements());
    if (const auto* stored = lazy->as<Stored>())
      return text_.load({stored->place, lazy->type.dtype}, offset_of(position, stored->strides));
    std::string key = fmt::format("{}", static_cast<const void*>(lazy.get()));
    for (const Index& index : position) key += "," + index.text();
    if (const Variable* known = text_.recall(key)) return *known;
    if (++repeats_[lazy.get()] > kMostRepeats && !lazy->operands.empty()) throw Unfusable{lazy};
    const auto compute = [&] {
      return text_.remember(
          key, std::visit([&](const auto& form) { return this->compute(form, lazy, position); }, lazy->form));
    };
    return lazy->as<Fold>() != nullptr && is_row_fold(*lazy, position) ? text_.at_top(compute) : compute();
  }

  bool is_row_fold(const Expression& fold, const Position& position) const {
    return fold_ && fold.as<Fold>()->is_cooperative && fold.elements() == fold_->elements() &&
           fold_length(fold) == length_ && std::ranges::all_of(position, [](const Index& index) {
             return index.variation() == Index::with_row;
           });
  }

  Variable compute(const Fold& fold, const Lazy& lazy, const Position& position) {
    const DType dtype = lazy->type.dtype;
    const int64_t length = fold_length(*lazy);
    const bool is_shared = is_row_fold(*lazy, position);
    if (!is_shared && length > kShortFold && (lazy != assignments_[0].value || fold_)) throw Unfusable{lazy};
    const Variable total =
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
          fmt::format("across_row<{}>({}, {})", row_threads_, total.text, combiner_text(fold.kind, dtype)),
          false);
    }
    const std::string step = text_.new_name();
    text_.open_scope();
    take_in(Index::variable(step, length, Index::with_thread), "true");
    text_.close_scope(
        fmt::format("_Pragma(\"unroll 4\") for (Index {0} = 0; {0} < {1}; ++{0})", step, length));
    return total;
  }

  /// `formula` turns the operands' elements, which broadcast, into the result's.
  template <class Formula>
  Variable elementwise(const Lazy& lazy, const Position& position, Formula&& formula) {
    std::vector<std::string> elements;
    bool any_lanes = false;
    for (const Lazy& operand : lazy->operands) {
      const Variable element = value_at(operand, broadcast_from(position, operand->shape()));
      elements.push_back(element.text);
      any_lanes = any_lanes || element.has_lanes;
    }
    return text_.define(lazy->type.dtype, formula(elements), any_lanes);
  }

  Variable compute(const prim::Map& map, const Lazy& lazy, const Position& position) {
    needs_special_ = needs_special_ || is_special(map.function);
    return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
      return map_text(map.function, lazy->operands.back()->type.dtype, elements);
    });
  }

  Variable compute(const prim::Cast& /*cast*/, const Lazy& lazy, const Position& position) {
    return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
      return cast_text(elements[0], lazy->operands[0]->type.dtype, lazy->type.dtype);
    });
  }

  Variable compute(const prim::Bitcast& /*bitcast*/, const Lazy& lazy, const Position& position) {
    return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
      return fmt::format("same_bits<{}>({})", type_name(lazy->type.dtype), elements[0]);
    });
  }

  Variable compute(const Uniform& uniform, const Lazy& lazy, const Position& position) {
    return elementwise(lazy, position, [&](const std::vector<std::string>& elements) {
      return fmt::format("uniform({}ULL, {}, {})", uniform.seed, elements[0], elements[1]);
    });
  }

  Variable compute(const Locate& locate, const Lazy& lazy, const Position& position) {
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

  Variable compute(const prim::Constant& constant, const Lazy& lazy, const Position& /*position*/) {
    return text_.define(lazy->type.dtype, constant_text(constant, lazy->type.dtype), false);
  }

  Variable compute(const Sequence& sequence, const Lazy& /*lazy*/, const Position& position) {
    const auto& [start, counts, strides] = sequence.numbers;
    const Index number = offset_of(position_in(counts, position[0]), strides);
    text_.note_size(number.largest());
    return text_.define(DType::int64, fmt::format("int64_t({}) + {}", number.text(), start),
                        has_lanes(number));
  }

  Variable compute(const prim::Gather& gather, const Lazy& lazy, const Position& position) {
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
      is_held = {fmt::format("{} && {} >= 0", is_held.text, index.text),
                 is_held.has_lanes || index.has_lanes};
      source.push_back(Index::variable(fmt::format("Index({0} < 0 ? 0 : {0})", index.text),
                                       table->shape()[dim],
                                       index.has_lanes ? Index::with_lane : Index::with_thread));
    }
    const Variable found = value_at(table, source);
    return text_.define(
        lazy->type.dtype,
        fmt::format("{} ? {} : {}{{}}", is_held.text, found.text, type_name(lazy->type.dtype)),
        is_held.has_lanes || found.has_lanes);
  }

  Variable compute(const prim::Reshape& /*reshape*/, const Lazy& lazy, const Position& position) {
    const Lazy& source = lazy->operands[0];
    return value_at(source, position_in(source->shape(), offset_of(position, strides_of(lazy->shape()))));
  }

  Variable compute(const prim::Transpose& transpose, const Lazy& lazy, const Position& position) {
    Position source(position.size());
    for (size_t dim = 0; dim < source.size(); ++dim) source[transpose.order[dim]] = position[dim];
    return value_at(lazy->operands[0], source);
  }

  Variable compute(const prim::Broadcast& /*broadcast*/, const Lazy& lazy, const Position& position) {
    return value_at(lazy->operands[0], broadcast_from(position, lazy->operands[0]->shape()));
  }

  Variable compute(const prim::Slice& slice, const Lazy& lazy, Position position) {
    position[slice.dim] = position[slice.dim] * slice.step + slice.start;
    return value_at(lazy->operands[0], position);
  }

  template <class Form>
  requires std::same_as<Form, Stored> || std::same_as<Form, Deferred> Variable
  compute(const Form& /*form*/, const Lazy& lazy, const Position& /*position*/) {
    throw Unfusable{lazy};
  }

  const std::vector<Assignment>& assignments_;
  Lazy fold_;
  int64_t elements_, length_;
  KernelText text_;
  int64_t packs_;
  int row_threads_ = 1;
  std::vector<std::string> outputs_;
  std::string fault_;
  bool needs_special_ = false;
  std::map<const Expression*, int> repeats_;
};

}  // namespace

Lazy leading_fold(const Lazy& value) {
  Lazy found;
  std::set<const Expression*> seen;
  search(value, seen, [&](const Lazy& next) {
    const auto* fold = next->as<Fold>();
    if (fold != nullptr && fold_length(*next) > kShortFold) found = next;
    return found != nullptr;
  });
  return found && found->as<Fold>()->is_cooperative ? found : nullptr;
}

FusedKernel fuse(const std::vector<Assignment>& assignments) { return Fusion(assignments).write(); }

}  // namespace dtplan::runtime::gpu
