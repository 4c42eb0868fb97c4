#pragma once

#include <map>

#include "planner/models/decoder/decoder_config.h"
#include "planner/ops/autograd/var.h"
#include "planner/ops/graph_builder.h"

namespace dtplan::models {

/// Writes a forward pass module by module, with the ops that eager PyTorch runs for transformers' code.
class ModuleWriter : public OpWriter {
 public:
  /// While it lives, ops and parameters belong to the submodule `name` of the current module.
  class Scope {
   public:
    Scope(ModuleWriter& writer, const std::string& name);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { writer_.module_ = std::move(outer_); }

   private:
    ModuleWriter& writer_;
    std::string outer_;
  };

  explicit ModuleWriter(const DecoderConfig& config) : config_(config) {}

  const Graph& graph() const override { return builder_.graph(); }
  const DecoderConfig& config() const { return config_; }
  const ModulePaths& paths() const { return config_.paths; }

  Var input(const std::string& name, const TensorType& type);
  /// These two are in the current module.
  Var parameter(const std::string& name, const Shape& shape);
  Var buffer(const std::string& name, const TensorType& type);
  /// The graph that returns `result` as `name`.
  Graph finish(Var result, const std::string& name);

  /// Each of these three is the submodule `name`.
  Var linear(const std::string& name, Var x, int64_t width, bool has_bias);
  Var norm(const std::string& name, Var x, const NormConfig& norm);
  Var mlp(const std::string& name, Var x, const MlpConfig& mlp);
  /// Does nothing outside training.
  Var dropout(Var x, double rate);

 private:
  void add_node(const std::string& op, std::vector<Argument> arguments, int results) override;

  const DecoderConfig& config_;
  GraphBuilder builder_;
  std::string module_;
  std::map<std::string, int> name_counts_;
};

/// `x` times `weight`, [in, out], over the last dim. `bias` may be None.
Var project(Var x, Var weight, Var bias);
/// `x` over its root mean square along the last dim, in at least float32.
Var rms_normalized(Var x, double epsilon);
Var activate(Var x, Activation activation);
/// Adds no op for a factor of 1.
Var scaled(Var x, double factor);

}  // namespace dtplan::models
