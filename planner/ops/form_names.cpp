#include <map>

#include "planner/base/text.h"
#include "planner/ops/forms.h"

namespace dtplan {
namespace {

// clang-format off
constexpr std::string_view kFormNames =
    "__ilshift__.Scalar __ilshift__.Tensor __irshift__.Scalar __irshift__.Tensor __ixor__.Scalar "
    "__ixor__.Tensor __lshift__.Scalar_out __lshift__.Tensor_out __rshift__.Scalar_out "
    "__rshift__.Tensor_out _adaptive_avg_pool2d_backward.out _amp_foreach_non_finite_check_and_unscale_ "
    "_batch_norm_with_update.out _fft_c2c.out _fft_c2r.out _fft_r2c.out _foreach_abs _foreach_abs_ "
    "_foreach_acos _foreach_acos_ _foreach_add.List _foreach_add.Scalar _foreach_add.ScalarList "
    "_foreach_add.Tensor _foreach_add_.List _foreach_add_.Scalar _foreach_add_.ScalarList "
    "_foreach_add_.Tensor _foreach_addcdiv_.Scalar _foreach_addcdiv_.ScalarList _foreach_addcdiv_.Tensor "
    "_foreach_addcmul.Scalar _foreach_addcmul_.Scalar _foreach_addcmul_.ScalarList _foreach_addcmul_.Tensor "
    "_foreach_asin _foreach_asin_ _foreach_atan _foreach_atan_ _foreach_ceil _foreach_ceil_ "
    "_foreach_clamp_max.List _foreach_clamp_max.Scalar _foreach_clamp_max.ScalarList "
    "_foreach_clamp_max_.List _foreach_clamp_max_.Scalar _foreach_clamp_max_.ScalarList "
    "_foreach_clamp_min.List _foreach_clamp_min.Scalar _foreach_clamp_min.ScalarList "
    "_foreach_clamp_min_.List _foreach_clamp_min_.Scalar _foreach_clamp_min_.ScalarList _foreach_clone "
    "_foreach_cos _foreach_cos_ _foreach_cosh _foreach_cosh_ _foreach_div.List _foreach_div.Scalar "
    "_foreach_div.ScalarList _foreach_div.Tensor _foreach_div_.List _foreach_div_.Scalar "
    "_foreach_div_.ScalarList _foreach_div_.Tensor _foreach_erf _foreach_erf_ _foreach_erfc _foreach_erfc_ "
    "_foreach_exp _foreach_exp_ _foreach_expm1 _foreach_expm1_ _foreach_floor _foreach_floor_ _foreach_frac "
    "_foreach_frac_ _foreach_lerp.List _foreach_lerp.Scalar _foreach_lerp.ScalarList _foreach_lerp_.List "
    "_foreach_lerp_.Scalar _foreach_lerp_.ScalarList _foreach_lgamma _foreach_lgamma_ _foreach_log "
    "_foreach_log10 _foreach_log10_ _foreach_log1p _foreach_log1p_ _foreach_log2 _foreach_log2_ "
    "_foreach_log_ _foreach_max _foreach_maximum.List _foreach_maximum_.List _foreach_minimum.List "
    "_foreach_minimum_.List _foreach_mm _foreach_mul.List _foreach_mul.Scalar _foreach_mul.ScalarList "
    "_foreach_mul.Tensor _foreach_mul_.List _foreach_mul_.Scalar _foreach_mul_.ScalarList "
    "_foreach_mul_.Tensor _foreach_neg _foreach_neg_ _foreach_norm.Scalar _foreach_pow.List "
    "_foreach_pow.Scalar _foreach_pow.ScalarAndTensor _foreach_pow.ScalarList _foreach_pow_.List "
    "_foreach_pow_.Scalar _foreach_pow_.ScalarList _foreach_powsum.Scalar _foreach_reciprocal "
    "_foreach_reciprocal_ _foreach_round _foreach_round_ _foreach_rsqrt _foreach_rsqrt_ _foreach_sigmoid "
    "_foreach_sigmoid_ _foreach_sign _foreach_sign_ _foreach_sin _foreach_sin_ _foreach_sinh _foreach_sinh_ "
    "_foreach_sqrt _foreach_sqrt_ _foreach_sub.List _foreach_sub.Scalar _foreach_sub.ScalarList "
    "_foreach_sub_.List _foreach_sub_.Scalar _foreach_sub_.ScalarList _foreach_tan _foreach_tan_ "
    "_foreach_tanh _foreach_tanh_ _foreach_trunc _foreach_trunc_ _foreach_zero_ _fused_adam "
    "_fused_adam.tensor_lr _fused_adam_ _fused_adam_.tensor_lr _fused_adamw _fused_adamw.tensor_lr "
    "_fused_adamw_ _fused_adamw_.tensor_lr _index_put_impl.out _index_put_impl_ _linalg_det.result "
    "_linalg_slogdet.sign _linalg_solve_ex.result _native_batch_norm_legit.no_stats_out "
    "_native_batch_norm_legit.out _native_batch_norm_legit_no_training.out _scaled_mm.out "
    "_upsample_bicubic2d_aa.out _upsample_bicubic2d_aa_backward.grad_input _upsample_bilinear2d_aa.out "
    "_upsample_bilinear2d_aa_backward.grad_input _upsample_lanczos2d_aa.out "
    "_upsample_lanczos2d_aa_backward.grad_input _upsample_nearest_exact1d.out "
    "_upsample_nearest_exact1d_backward.grad_input _upsample_nearest_exact2d.out "
    "_upsample_nearest_exact2d_backward.grad_input _upsample_nearest_exact3d.out "
    "_upsample_nearest_exact3d_backward.grad_input abs.out abs_ acos.out acos_ acosh.out acosh_ "
    "add.Scalar_out add.out add_.Scalar add_.Tensor addcdiv.out addcdiv_ addcmul.out addcmul_ addmm.out "
    "addmm_ amax.out amin.out angle.out any.out asin.out asin_ asinh.out asinh_ atan.out atan2.out atan2_ "
    "atan_ atanh.out atanh_ baddbmm.out baddbmm_ bernoulli.float_out bernoulli.out bernoulli_.float "
    "bitwise_and.Scalar_Tensor_out bitwise_and.Scalar_out bitwise_and.Tensor_out bitwise_and_.Scalar "
    "bitwise_and_.Tensor bitwise_left_shift.Scalar_Tensor_out bitwise_left_shift.Tensor_Scalar_out "
    "bitwise_left_shift.Tensor_out bitwise_left_shift_.Tensor bitwise_left_shift_.Tensor_Scalar "
    "bitwise_not.out bitwise_not_ bitwise_or.Scalar_Tensor_out bitwise_or.Scalar_out bitwise_or.Tensor_out "
    "bitwise_or_.Scalar bitwise_or_.Tensor bitwise_right_shift.Scalar_Tensor_out "
    "bitwise_right_shift.Tensor_Scalar_out bitwise_right_shift.Tensor_out bitwise_right_shift_.Tensor "
    "bitwise_right_shift_.Tensor_Scalar bitwise_xor.Scalar_Tensor_out bitwise_xor.Scalar_out "
    "bitwise_xor.Tensor_out bitwise_xor_.Scalar bitwise_xor_.Tensor bmm.out bucketize.Tensor_out ceil.out "
    "ceil_ celu.out celu_ cholesky.out cholesky_inverse.out cholesky_solve.out clamp.Tensor_out clamp.out "
    "clamp_ clamp_.Tensor clamp_max.Tensor_out clamp_max.out clamp_max_ clamp_max_.Tensor "
    "clamp_min.Tensor_out clamp_min.out clamp_min_ clamp_min_.Tensor clip.Tensor_out clip.out clip_ "
    "clip_.Tensor clone.out conj_physical.out conj_physical_ constant_pad_nd.out convolution.out "
    "convolution_backward.out copy.out copy_ copysign.Scalar_out copysign.out copysign_.Scalar "
    "copysign_.Tensor cos.out cos_ cosh.out cosh_ deg2rad.out deg2rad_ detach_ diagonal_scatter.out "
    "digamma.out digamma_ div.Scalar_mode_out div.Scalar_out div.out div.out_mode div_.Scalar "
    "div_.Scalar_mode div_.Tensor div_.Tensor_mode elu.out elu_ embedding.out embedding_dense_backward.out "
    "eq.Scalar_out eq.Tensor_out eq_.Scalar eq_.Tensor erf.out erf_ erfc.out erfc_ erfinv.out erfinv_ "
    "exp.out exp2.out exp2_ exp_ expm1.out expm1_ exponential.out exponential_ eye.m_out fill_.Scalar "
    "flip.out float_power.Scalar_out float_power.Tensor_Scalar_out float_power.Tensor_Tensor_out "
    "float_power_.Scalar float_power_.Tensor floor.out floor_ fmax.out fmin.out fmod.Scalar_out "
    "fmod.Tensor_out fmod_.Scalar fmod_.Tensor frac.out frac_ frexp.Tensor_out gcd.out gcd_ ge.Scalar_out "
    "ge.Tensor_out ge_.Scalar ge_.Tensor gelu.out gelu_ gelu_backward.grad_input geometric.out geometric_ "
    "geqrf.a grid_sampler_2d.out grid_sampler_2d_backward.out grid_sampler_3d.out "
    "grid_sampler_3d_backward.out gt.Scalar_out gt.Tensor_out gt_.Scalar gt_.Tensor hardshrink.out "
    "hardsigmoid.out hardsigmoid_ hardtanh.out hardtanh_ heaviside.out heaviside_ hypot.out hypot_ i0.out "
    "i0_ igamma.out igamma_ igammac.out igammac_ index.Tensor_out index_fill.int_Scalar_out "
    "index_fill.int_Tensor_out index_fill_.int_Scalar index_fill_.int_Tensor index_put.out index_put_ "
    "index_reduce.out index_reduce_ index_select.out isinf.out isnan.out isneginf.out isposinf.out "
    "kthvalue.values lcm.out lcm_ ldexp.out ldexp_ le.Scalar_out le.Tensor_out le_.Scalar le_.Tensor "
    "leaky_relu.out leaky_relu_ lerp.Scalar_out lerp.Tensor_out lerp_.Scalar lerp_.Tensor lgamma.out "
    "lgamma_ linalg_cholesky_ex.L linalg_cross.out linalg_eig.out linalg_householder_product.out "
    "linalg_inv_ex.inverse linalg_ldl_factor_ex.out linalg_ldl_solve.out linalg_lu.out "
    "linalg_lu_factor_ex.out linalg_lu_solve.out linalg_matrix_exp.out linalg_pinv.atol_rtol_tensor_out "
    "linalg_solve_triangular.out log.out log10.out log10_ log1p.out log1p_ log2.out log2_ log_ "
    "log_normal.out log_normal_ logaddexp.out logaddexp2.out logical_and.out logical_and_ logical_not.out "
    "logical_not_ logical_or.out logical_or_ logical_xor.out logical_xor_ logit.out logit_ "
    "logit_backward.grad_input lt.Scalar_out lt.Tensor_out lt_.Scalar lt_.Tensor lu_unpack.out "
    "masked_fill.Scalar_out masked_fill_.Scalar max.dim_max max.out "
    "max_pool2d_with_indices_backward.grad_input max_unpool2d.out max_unpool3d.out maximum.out mean.out "
    "median.dim_values min.dim_min min.out minimum.out mish.out mish_ mm.out mode.values mul.Scalar_out "
    "mul.out mul_.Scalar mul_.Tensor multinomial.out mvlgamma.out mvlgamma_ nan_to_num.out nan_to_num_ "
    "nanmedian.dim_values native_batch_norm.out native_batch_norm_backward.out native_dropout.out "
    "native_dropout_backward.out native_group_norm.out native_layer_norm.out native_layer_norm_backward.out "
    "ne.Scalar_out ne.Tensor_out ne_.Scalar ne_.Tensor neg.out neg_ nextafter.out nextafter_ normal.out "
    "normal_ ormqr.out polygamma.out polygamma_ pow.Scalar_out pow.Tensor_Scalar_out pow.Tensor_Tensor_out "
    "pow_.Scalar pow_.Tensor prod.int_out rad2deg.out rad2deg_ randint_like.low_dtype_out reciprocal.out "
    "reciprocal_ relu.out relu6_ relu_ remainder.Scalar_Tensor_out remainder.Scalar_out "
    "remainder.Tensor_out remainder_.Scalar remainder_.Tensor roll.out round.decimals_out round.out round_ "
    "round_.decimals rrelu_with_noise.out rsqrt.out rsqrt_ rsub.Scalar_out scatter_.src scatter_.value "
    "select_scatter.out selu_ sgn.out sgn_ sigmoid.out sigmoid_ sigmoid_backward.grad_input sign.out sign_ "
    "signbit.out silu.out silu_ silu_backward.grad_input sin.out sin_ sinc.out sinc_ sinh.out sinh_ "
    "softplus.out softshrink.out special_airy_ai.out special_bessel_j0.out special_bessel_j1.out "
    "special_bessel_y0.out special_bessel_y1.out special_chebyshev_polynomial_t.n_scalar_out "
    "special_chebyshev_polynomial_t.out special_chebyshev_polynomial_t.x_scalar_out "
    "special_chebyshev_polynomial_u.n_scalar_out special_chebyshev_polynomial_u.out "
    "special_chebyshev_polynomial_u.x_scalar_out special_chebyshev_polynomial_v.n_scalar_out "
    "special_chebyshev_polynomial_v.out special_chebyshev_polynomial_v.x_scalar_out "
    "special_chebyshev_polynomial_w.n_scalar_out special_chebyshev_polynomial_w.out "
    "special_chebyshev_polynomial_w.x_scalar_out special_entr.out special_erfcx.out "
    "special_hermite_polynomial_h.n_scalar_out special_hermite_polynomial_h.out "
    "special_hermite_polynomial_h.x_scalar_out special_hermite_polynomial_he.n_scalar_out "
    "special_hermite_polynomial_he.out special_hermite_polynomial_he.x_scalar_out special_i0e.out "
    "special_i1.out special_i1e.out special_laguerre_polynomial_l.n_scalar_out "
    "special_laguerre_polynomial_l.out special_laguerre_polynomial_l.x_scalar_out "
    "special_legendre_polynomial_p.n_scalar_out special_legendre_polynomial_p.out "
    "special_legendre_polynomial_p.x_scalar_out special_log_ndtr.out special_modified_bessel_i0.out "
    "special_modified_bessel_i1.out special_modified_bessel_k0.out special_modified_bessel_k1.out "
    "special_ndtri.out special_scaled_modified_bessel_k0.out special_scaled_modified_bessel_k1.out "
    "special_shifted_chebyshev_polynomial_t.n_scalar_out special_shifted_chebyshev_polynomial_t.out "
    "special_shifted_chebyshev_polynomial_t.x_scalar_out "
    "special_shifted_chebyshev_polynomial_u.n_scalar_out special_shifted_chebyshev_polynomial_u.out "
    "special_shifted_chebyshev_polynomial_u.x_scalar_out "
    "special_shifted_chebyshev_polynomial_v.n_scalar_out special_shifted_chebyshev_polynomial_v.out "
    "special_shifted_chebyshev_polynomial_v.x_scalar_out "
    "special_shifted_chebyshev_polynomial_w.n_scalar_out special_shifted_chebyshev_polynomial_w.out "
    "special_shifted_chebyshev_polynomial_w.x_scalar_out special_spherical_bessel_j0.out "
    "special_xlog1py.other_scalar_out special_xlog1py.out special_xlog1py.self_scalar_out "
    "special_zeta.other_scalar_out special_zeta.out special_zeta.self_scalar_out sqrt.out sqrt_ square.out "
    "square_ squeeze_ squeeze_.dim squeeze_.dims std.correction_out sub.Scalar_out sub.out sub_.Scalar "
    "sub_.Tensor tan.out tan_ tanh.out tanh_ tanh_backward.grad_input threshold.out threshold_ "
    "threshold_backward.grad_input triangular_solve.X true_divide.out true_divide_.Tensor trunc.out trunc_ "
    "uniform.out uniform_ upsample_bicubic2d.out upsample_bicubic2d_backward.grad_input "
    "upsample_bilinear2d.out upsample_bilinear2d_backward.grad_input upsample_linear1d.out "
    "upsample_linear1d_backward.grad_input upsample_nearest1d.out upsample_nearest1d_backward.grad_input "
    "upsample_nearest2d.out upsample_nearest2d_backward.grad_input upsample_nearest3d.out "
    "upsample_nearest3d_backward.grad_input upsample_trilinear3d.out "
    "upsample_trilinear3d_backward.grad_input var.correction_out var_mean.correction_out where.self_out "
    "xlogy.OutScalar_Other xlogy.OutScalar_Self xlogy.OutTensor xlogy_.Scalar_Other xlogy_.Tensor zero_ ";
// clang-format on

}  // namespace

const std::vector<std::string>& known_form_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const std::string_view name : split(trim(kFormNames), ' ')) {
      all.push_back(std::string(name) + (name.find('.') == std::string_view::npos ? ".default" : ""));
    }
    return all;
  }();
  return names;
}

std::vector<std::string> out_arguments(const std::string& name, const std::string& overload) {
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
  const auto found = several.find(name + "." + overload);
  if (found != several.end()) return found->second;
  return {overload == "grad_input" ? "grad_input" : "out"};
}

}  // namespace dtplan
