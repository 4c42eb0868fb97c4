#include "runtime/gpu/codegen/fusion.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "runtime/gpu/codegen/evaluator.h"
#include "runtime/gpu/codegen/formulas.h"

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

/// The buffers that the assignments read whole, in order, and in no other way.
std::vector<int> read_in_place(const std::vector<Assignment>& assignments) {
  std::map<int, bool> is_in_order;
  std::set<std::pair<const Expression*, bool>> seen;
  const auto visit = [&](const auto& self, const Lazy& value, bool keeps_order) -> void {
    keeps_order = keeps_order && value->elements() == assignments[0].value->elements();
    if (!seen.emplace(value.get(), keeps_order).second) return;
    if (const auto* stored = value->as<Stored>()) {
      bool& so_far = is_in_order.emplace(stored->place.buffer, true).first->second;
      so_far = so_far && keeps_order && value->is_dense() && stored->place.offset == 0;
    }
    const bool is_pointwise = value->as<prim::Map>() != nullptr || value->as<prim::Cast>() != nullptr ||
                              value->as<prim::Reshape>() != nullptr;
    for (const Lazy& operand : value->operands) self(self, operand, keeps_order && is_pointwise);
  };
  for (const Assignment& assignment : assignments) visit(visit, assignment.value, !assignment.offsets);
  std::vector<int> buffers;
  for (const auto& [buffer, holds] : is_in_order) {
    if (holds) buffers.push_back(buffer);
  }
  return buffers;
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

RowLayout rows_of(const Lazy& fold, int64_t packs) {
  // A row that fits a warp gets a thread for each pack. A longer one gives each thread a few packs, which
  // stay in registers between passes.
  constexpr int kMaxPacksInRegisters = 4;
  const auto threads = std::bit_ceil<uint64_t>(ceil_div(packs, packs <= 32 ? 1 : kMaxPacksInRegisters));
  return {fold, packs, static_cast<int>(std::min<uint64_t>(kMaxRowThreads, threads))};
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
        packs_(length_ / text_.lanes()),
        evaluator_(text_, rows_of(fold_, packs_), assignments[0].value) {
    for (const Assignment& assignment : assignments)
      outputs_.push_back(text_.add_output(assignment.value->type.dtype));
  }

  FusedKernel write() {
    const auto [blocks, threads] = fold_ ? write_by_rows() : write_by_elements();
    if (blocks > INT32_MAX) throw MachineError("a shard of {} elements is too large for a GPU", elements_);
    text_.note_size(blocks * threads);
    FusedKernel fused{{text_.finish(!fold_), blocks, threads, evaluator_.needs_special_functions()},
                      {},
                      evaluator_.checks_indices(),
                      fold_ ? std::vector<int>{} : read_in_place(assignments_)};
    for (const KernelText::Pointer& input : text_.inputs()) fused.inputs.push_back(input.place);
    return fused;
  }

 private:
  std::pair<int64_t, int> write_by_elements() {
    // Eight warps: a conventional size, of which several blocks fit a multiprocessor.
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
    const int row_threads = rows_of(fold_, packs_).threads;
    const int rows_a_block = row_threads > 32 ? 1 : 128 / row_threads;
    // Threads past the last row repeat it, so that every thread of a warp reaches each shuffle.
    text_.line(fmt::format("const Index any_row = Index(block_index()) * {} + thread_index() / {};",
                           rows_a_block, row_threads));
    text_.line(fmt::format("const Index row = any_row < {0} ? any_row : {0} - 1;", rows));
    text_.line(fmt::format("const Index member = thread_index() % {};", row_threads));
    const Index row = Index::variable("row", rows, Index::with_row);
    const std::string is_row = fmt::format("any_row < {}", rows);
    if (elements_ != rows) {
      evaluator_.over_row([&](const Index& column, const std::string& is_inside) {
        assign_all(elements_, row * length_ + column, is_row + " && " + is_inside);
      });
    }
    assign_all(rows, row, is_row + " && member == 0");
    return {ceil_div(rows, rows_a_block), rows_a_block * row_threads};
  }

  void assign_all(int64_t elements, const Index& flat, const std::string& condition) {
    // Every load comes before any store, so that a result may take an operand's place.
    std::vector<Variable> values(assignments_.size());
    for (size_t index = 0; index < assignments_.size(); ++index) {
      const Lazy& lazy = assignments_[index].value;
      if (lazy->elements() == elements)
        values[index] = evaluator_.value_at(lazy, position_in(lazy->shape(), flat));
    }
    for (size_t index = 0; index < assignments_.size(); ++index) {
      const auto& [lazy, target, offsets, combine] = assignments_[index];
      if (lazy->elements() != elements) continue;
      const Position position = position_in(lazy->shape(), flat);
      const Variable& value = values[index];
      const DType dtype = lazy->type.dtype;
      const std::string& to = outputs_[index];
      if (!offsets) {
        text_.store(to, {target.place, dtype}, offset_of(position, target.strides), value, condition);
        continue;
      }
      const std::string offset = evaluator_.value_at(offsets, position).text;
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

  const std::vector<Assignment>& assignments_;
  Lazy fold_;
  int64_t elements_, length_;
  KernelText text_;
  int64_t packs_;
  Evaluator evaluator_;
  std::vector<std::string> outputs_;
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
