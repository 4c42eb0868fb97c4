#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/gpu/codegen/expression.h"
#include "runtime/gpu/codegen/index.h"

namespace dtplan::runtime::gpu {

/// A kernel's statements as they are written: its scopes, its variables and its memory accesses.
/// A thread works on `lanes` neighbouring elements at once.
class KernelText {
 public:
  /// An element, or one for each lane.
  struct Variable {
    std::string text;
    bool has_lanes = false;
  };
  struct Pointer {
    Place place;
    DType dtype;
  };
  struct Scope {
    std::string code;
    std::map<std::string, Variable> known;
  };

  explicit KernelText(int lanes) : lanes_(lanes) {}

  int lanes() const { return lanes_; }
  std::string new_name() { return "v" + std::to_string(names_++); }
  void line(const std::string& statement) { scopes_.back().code += statement + "\n"; }
  /// Runs the statement for each lane, if it has lanes.
  void line(const std::string& statement, bool has_lanes) {
    line((has_lanes ? "EACH_LANE " : "") + statement);
  }
  Variable define(DType dtype, const std::string& formula, bool has_lanes);

  /// What remember() was given in this scope or one around it, or null.
  const Variable* recall(const std::string& key) const;
  Variable remember(const std::string& key, const Variable& value) {
    return scopes_.back().known[key] = value;
  }

  void open_scope() { scopes_.emplace_back(); }
  /// Ends the scope, as the body of `header`.
  void close_scope(const std::string& header);
  /// Runs `work` in the outermost scope, whose new statements come before the scopes that are open.
  template <class Work>
  Variable at_top(Work&& work) {
    const std::vector<Scope> inner(scopes_.begin() + 1, scopes_.end());
    scopes_.resize(1);
    Variable result = work();
    scopes_.insert(scopes_.end(), inner.begin(), inner.end());
    return result;
  }

  /// From now on, each lane reads a whole pack from this tensor, whose other elements are asked for later.
  void read_across(const Place& place) { across_ = place; }
  Variable load(const Pointer& from, const Index& offset);
  /// Only if `condition`, which is text, holds.
  void store(const std::string& to, const Pointer& pointer, const Index& offset, const Variable& value,
             const std::string& condition);
  /// The name of a new parameter to write through.
  std::string add_output(DType dtype);
  /// Indices are 32 bits wide unless told of a larger number.
  void note_size(int64_t size) { largest_ = std::max(largest_, size); }

  const std::vector<Pointer>& inputs() const { return inputs_; }
  /// From the parameter list on: the inputs, then the outputs.
  std::string finish(bool may_alias) const;

 private:
  bool moves_as_pack(const Pointer& pointer, const Index& offset) const;

  int lanes_;
  Place across_;
  int names_ = 0;
  int64_t largest_ = 0;
  std::vector<Scope> scopes_{1};
  std::vector<Pointer> inputs_;
  std::vector<DType> outputs_;
};

}  // namespace dtplan::runtime::gpu
