#include "planner/ops/registry/operator_names.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace dtplan {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

constexpr std::array<std::string_view, 2> kListMarkers = {"_foreach_", "_fused_adam"};

constexpr std::array<Renaming, 2> kElementOperators = {{
    {"aten._foreach_norm", "aten.linalg_vector_norm"},
    {"aten._foreach_powsum", "aten.linalg__powsum"},
}};

}  // namespace

std::string dotted_name(std::string_view written) {
  constexpr std::string_view kPythonPath = "torch.ops.";
  if (written == "redistribute") return "dtplan.redistribute";
  if (written.starts_with(kPythonPath)) written.remove_prefix(kPythonPath.size());
  std::string name(written);
  if (const size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, ".");
  return name;
}

std::string without_in_place(std::string base) {
  if (const size_t marker = base.find(".__i"); marker != std::string::npos) return base.erase(marker + 3, 1);
  return base.ends_with('_') && !base.ends_with("__") ? base.substr(0, base.size() - 1) : "";
}

std::vector<std::string> source_names(const std::string& base) {
  std::vector<std::string> names = {base, base + "_functional"};
  // Its plain overloads take no `self`, so normal_ is the in-place form of normal_functional.
  if (base == "aten.normal") std::ranges::reverse(names);
  return names;
}

std::vector<std::string> out_arguments(const std::string& base, const std::string& overload) {
  static const std::map<std::string, std::vector<std::string>> several = {
      {"aten._batch_norm_with_update.out", {"out", "save_mean", "save_invstd", "reserve"}},
      {"aten._linalg_det.result", {"result", "LU", "pivots"}},
      {"aten._linalg_slogdet.sign", {"sign", "logabsdet", "LU", "pivots"}},
      {"aten._linalg_solve_ex.result", {"result", "LU", "pivots", "info"}},
      {"aten._native_batch_norm_legit.no_stats_out", {"out", "save_mean", "save_invstd"}},
      {"aten._native_batch_norm_legit.out", {"out", "save_mean", "save_invstd"}},
      {"aten._native_batch_norm_legit_no_training.out", {"out0", "out1", "out2"}},
      {"aten.convolution_backward.out", {"out0", "out1", "out2"}},
      {"aten.frexp.Tensor_out", {"mantissa", "exponent"}},
      {"aten.geqrf.a", {"a", "tau"}},
      {"aten.grid_sampler_2d_backward.out", {"out0", "out1"}},
      {"aten.grid_sampler_3d_backward.out", {"out0", "out1"}},
      {"aten.kthvalue.values", {"values", "indices"}},
      {"aten.linalg_cholesky_ex.L", {"L", "info"}},
      {"aten.linalg_eig.out", {"eigenvalues", "eigenvectors"}},
      {"aten.linalg_inv_ex.inverse", {"inverse", "info"}},
      {"aten.linalg_ldl_factor_ex.out", {"LD", "pivots", "info"}},
      {"aten.linalg_lu.out", {"P", "L", "U"}},
      {"aten.linalg_lu_factor_ex.out", {"LU", "pivots", "info"}},
      {"aten.lu_unpack.out", {"P", "L", "U"}},
      {"aten.max.dim_max", {"max", "max_values"}},
      {"aten.median.dim_values", {"values", "indices"}},
      {"aten.min.dim_min", {"min", "min_indices"}},
      {"aten.mode.values", {"values", "indices"}},
      {"aten.nanmedian.dim_values", {"values", "indices"}},
      {"aten.native_batch_norm.out", {"out", "save_mean", "save_invstd"}},
      {"aten.native_batch_norm_backward.out", {"out0", "out1", "out2"}},
      {"aten.native_dropout.out", {"out0", "out1"}},
      {"aten.native_group_norm.out", {"out0", "out1", "out2"}},
      {"aten.native_layer_norm.out", {"out0", "out1", "out2"}},
      {"aten.native_layer_norm_backward.out", {"out0", "out1", "out2"}},
      {"aten.triangular_solve.X", {"X", "M"}},
      {"aten.var_mean.correction_out", {"out0", "out1"}},
      {"aten.sort.values", {"values", "indices"}},
      {"aten.topk.values", {"values", "indices"}},
  };
  const auto found = several.find(base + "." + overload);
  if (found != several.end()) return found->second;
  return {overload == "grad_input" ? "grad_input" : "out"};
}

bool is_list_form(std::string_view written) {
  return std::ranges::any_of(
      kListMarkers, [&](std::string_view marker) { return written.find(marker) != std::string_view::npos; });
}

std::string element_operator(const std::string& base) {
  constexpr std::string_view kForeach = "aten._foreach_";
  for (const auto& [list_name, element_name] : kElementOperators) {
    if (base == list_name) return std::string(element_name);
  }
  return base.starts_with(kForeach) ? "aten." + base.substr(kForeach.size()) : base;
}

bool only_checks(std::string_view op) {
  return std::ranges::any_of(
      std::array{"aten._assert_", "aten._linalg_check_errors", "aten._print", "aten._validate_",
                 "aten.record_stream", "aten.retain_grad", "aten.sym_constrain_range", "prim.", "profiler."},
      [&](std::string_view start) { return op.starts_with(start); });
}

}  // namespace dtplan
