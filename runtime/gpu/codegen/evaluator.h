#pragma once

#include <functional>
#include <map>

#include "runtime/gpu/codegen/kernel_text.h"

namespace dtplan::runtime::gpu {

/// CUDA's limit on the threads of a block.
constexpr int kMaxRowThreads = 1024;

/// How a kernel's threads share the rows of a fold.
struct RowLayout {
  Lazy fold;  ///< Null if each thread has elements of its own.
  int64_t packs = 0;
  /// For each row. With fewer than the most, their packs are unrolled and stay in registers.
  int threads = 1;
};

/// Writes the statements that compute an expression at a position. Views become index arithmetic, and value
/// numbering writes each common subexpression once.
class Evaluator {
 public:
  using Variable = KernelText::Variable;

  /// Of the long folds that threads do not share, only `root` may be done here.
  Evaluator(KernelText& text, RowLayout rows, Lazy root)
      : text_(text), rows_(std::move(rows)), root_(std::move(root)) {}

  /// Throws Unfusable.
  Variable value_at(const Lazy& lazy, const Position& position);
  /// Calls `visit` with each of this thread's columns, and with the condition that it is not past the end.
  void over_row(const std::function<void(const Index&, const std::string&)>& visit);

  bool needs_special_functions() const { return needs_special_; }
  bool checks_indices() const { return !fault_.empty(); }

 private:
  /// Turns the operands' elements, which broadcast, into the result's.
  using Formula = std::function<std::string(const std::vector<std::string>&)>;
  Variable elementwise(const Lazy& lazy, const Position& position, const Formula& formula);
  bool is_row_fold(const Expression& fold, const Position& position) const;

  Variable compute(const Stored& stored, const Lazy& lazy, const Position& position);
  Variable compute(const Deferred& deferred, const Lazy& lazy, const Position& position);
  Variable compute(const Sequence& sequence, const Lazy& lazy, const Position& position);
  Variable compute(const Uniform& uniform, const Lazy& lazy, const Position& position);
  Variable compute(const Locate& locate, const Lazy& lazy, const Position& position);
  Variable compute(const Fold& fold, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Constant& constant, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Map& map, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Cast& cast, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Bitcast& bitcast, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Reshape& reshape, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Transpose& transpose, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Broadcast& broadcast, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Gather& gather, const Lazy& lazy, const Position& position);
  Variable compute(const prim::Slice& slice, const Lazy& lazy, Position position);

  KernelText& text_;
  RowLayout rows_;
  Lazy root_;
  std::string fault_;
  bool needs_special_ = false;
  std::map<const Expression*, int> repeats_;
};

/// A lambda that combines two numbers.
std::string combiner_text(Reduction::Kind kind, DType dtype);

}  // namespace dtplan::runtime::gpu
