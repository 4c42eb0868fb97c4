#!/usr/bin/env python3
"""Rewrites op_cases.jsonl.gz: one call of each operator, with PyTorch's results. It needs PyTorch.

    make_op_cases.py VALUES.jsonl.gz

VALUES holds reference cases in the same format, of which one of each overload is kept. Their inputs come
from PyTorch's OpInfo database (BSD-3-Clause, by the PyTorch contributors). The calls below cover the
operators that those leave out.
"""

import gzip
import json
import math
import sys
from pathlib import Path

import torch
from attention_cases import attention_cases
from exchange_cases import exchange_cases

torch.manual_seed(0)
aten = torch.ops.aten


def real(*shape):
    return torch.randn(shape).round(decimals=3)


def ints(bound, *shape):
    return torch.randint(bound, shape)


def positive(*shape):
    return real(*shape).abs() + 0.1


def definite():
    root = real(3, 4, 4)
    return root @ root.mT + torch.eye(4)


def attention():
    return {"query": real(2, 4, 5, 8), "key": real(2, 2, 6, 8), "value": real(2, 2, 6, 8)}


def matrix():
    return {"self": real(4, 6)}


def image(dims):
    return real(2, 4, *[6] * dims)


CHECKED = [
    *[
        (name, matrix())
        for name in "hardswish log_sigmoid glu mT numpy_T trace lift_fresh lift_fresh_copy".split()
    ],
    *[
        (name, matrix())
        for name in "resolve_conj resolve_neg contiguous argsort zero flatten.using_ints".split()
    ],
    *[(name, matrix()) for name in "std_mean.correction diff geqrf".split()],
    *[
        (name, {"self": real(4, 6), "other": real(4, 6)})
        for name in "subtract.Tensor multiply.Tensor floor_divide type_as view_as reshape_as".split()
    ],
    *[(name, {"self": real(4, 6), "other": real(4, 6)}) for name in ("equal", "is_same_size", "expand_as")],
    *[(name, {"self": ints(9, 4, 6), "other": ints(9, 6)}) for name in ("__and__.Tensor", "__or__.Tensor")],
    *[(name, {"self": real(1)}) for name in ("item", "_local_scalar_dense")],
    ("prelu", {"self": image(1), "weight": real(4)}),
    ("matmul", {"self": real(2, 1, 4, 6), "other": real(3, 6, 5)}),
    ("mv", {"self": real(4, 6), "vec": real(6)}),
    ("outer", {"self": real(4), "vec2": real(6)}),
    ("linear", {"input": real(2, 3, 6), "weight": real(5, 6), "bias": real(5)}),
    ("einsum", {"equation": "...ij,jk,kk", "tensors": [real(2, 4, 6), real(6, 3), real(3, 3)]}),
    ("scaled_dot_product_attention", {**attention(), "attn_mask": real(5, 6) > -1, "enable_gqa": True}),
    ("scaled_dot_product_attention", {**attention(), "is_causal": True, "enable_gqa": True}),
    *[(f"conv{d}d", {"input": image(d), "weight": real(6, 2, *[3] * d), "groups": 2}) for d in (1, 2, 3)],
    *[
        (f"conv{d}d.padding", {"input": image(d), "weight": real(3, 4, *[2] * d), "padding": "same"})
        for d in (1, 2, 3)
    ],
    *[
        (name, {"input": image(d), "weight": real(4, 3, *[2] * d), "bias": real(3), "stride": [2] * d})
        for d, name in enumerate(["conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"], 1)
    ],
    *[(f"max_pool{d}d", {"self": image(d), "kernel_size": [2] * d}) for d in (1, 2, 3)],
    *[(f"adaptive_avg_pool{d}d", {"self": image(d), "output_size": [4] * d}) for d in (2, 3)],
    ("_adaptive_avg_pool3d_backward", {"grad_output": real(2, 4, 4, 4, 4), "self": image(3)}),
    *[
        (
            f"avg_pool{d}d_backward",
            {"grad_output": real(2, 4, *[3] * d), "self": image(d), "kernel_size": [3] * d, "stride": [2] * d}
            | {"padding": [1] * d, "ceil_mode": False, "count_include_pad": False, "divisor_override": None},
        )
        for d in (2, 3)
    ],
    (
        "max_pool3d_with_indices_backward",
        {"grad_output": real(2, 4, 3, 3, 3), "self": image(3), "kernel_size": [2] * 3, "stride": [2] * 3}
        | {"padding": [0] * 3, "dilation": [1] * 3, "ceil_mode": False, "indices": ints(216, 2, 4, 3, 3, 3)},
    ),
    *[
        (f"{name}{d}d.vec", {"input": image(d), "output_size": None, "scale_factors": [1.5] * d})
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for d in (1, 2, 3)
    ],
    *[
        (
            f"{name}.vec",
            {"input": image(d), "output_size": [4] * d, "align_corners": False, "scale_factors": None},
        )
        for d, names in enumerate(
            ["upsample_linear1d", "upsample_bilinear2d upsample_bicubic2d", "upsample_trilinear3d"], 1
        )
        for name in names.split()
        + (d == 2) * ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"]
    ],
    (
        "grid_sampler",
        {
            "input": image(2),
            "grid": real(2, 3, 3, 2),
            "interpolation_mode": 0,
            "padding_mode": 2,
            "align_corners": True,
        },
    ),
    *[
        (f"{mode}_pad{d}d", {"self": image(d), "padding": [2, 1] * d})
        for mode in ("reflection", "replication")
        for d in (1, 2, 3)
    ],
    ("pad", {"self": image(1), "pad": [2, 3], "mode": "circular"}),
    ("pixel_shuffle", {"self": image(2), "upscale_factor": 2}),
    ("layer_norm", {"input": image(1), "normalized_shape": [6], "weight": real(6)}),
    ("rms_norm", {"input": image(1), "normalized_shape": [6], "weight": real(6)}),
    ("group_norm", {"input": image(2), "num_groups": 2, "weight": real(4), "bias": real(4)}),
    ("_weight_norm", {"v": image(1), "g": real(1, 1, 6), "dim": 2}),
    (
        "batch_norm",
        {
            "input": image(1),
            "weight": real(4),
            "bias": None,
            "running_mean": real(4),
            "running_var": positive(4),
        }
        | {"training": False, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": False},
    ),
    (
        "instance_norm",
        {"input": image(1), "weight": real(4), "bias": real(4), "running_mean": None, "running_var": None}
        | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5, "cudnn_enabled": False},
    ),
    (
        "native_group_norm_backward",
        {
            "grad_out": image(1),
            "input": image(1),
            "mean": real(2, 2),
            "rstd": positive(2, 2),
            "weight": real(4),
        }
        | {"N": 2, "C": 4, "HxW": 6, "group": 2, "output_mask": [True] * 3},
    ),
    *[(name, {**matrix(), "dim": 1}) for name in ("softmax.int", "log_softmax.int")],
    *[
        (name, {**matrix(), "target": ints(6, 4), "weight": positive(6)})
        for name in ("nll_loss", "nll_loss_nd")
    ],
    ("nll_loss2d", {"self": image(2), "target": ints(4, 2, 6, 6)}),
    ("cross_entropy_loss", {**matrix(), "target": ints(6, 4), "weight": positive(6), "label_smoothing": 0.1}),
    *[(name, {**matrix(), "target": real(4, 6)}) for name in ("mse_loss", "l1_loss")],
    *[(name, {"A": definite()}) for name in ("linalg_inv", "linalg_det", "linalg_qr")],
    ("linalg_cholesky", {"self": definite()}),
    ("linalg_ldl_factor_ex", {"self": definite()}),
    ("linalg_solve", {"A": definite(), "B": real(3, 4, 2)}),
    ("concat", {"tensors": [real(4, 6), real(2, 6)]}),
    ("chunk", {**matrix(), "chunks": 2, "dim": 1}),
    ("narrow", {**matrix(), "dim": 1, "start": 2, "length": 2}),
    ("unflatten.int", {**matrix(), "dim": 1, "sizes": [2, 3]}),
    ("unfold", {**matrix(), "dimension": 1, "size": 3, "step": 2}),
    ("broadcast_to", {**matrix(), "size": [2, 4, 6]}),
    ("movedim.int", {"self": image(1), "source": 0, "destination": 2}),
    ("swapaxes", {**matrix(), "axis0": 0, "axis1": 1}),
    ("tile", {**matrix(), "dims": [2]}),
    ("repeat_interleave.self_int", {**matrix(), "repeats": 2, "dim": 1}),
    ("meshgrid.indexing", {"tensors": [real(4), real(6)], "indexing": "xy"}),
    ("one_hot", {"self": ints(5, 6), "num_classes": 5}),
    ("isin.Tensor_Tensor", {"elements": ints(9, 4, 6), "test_elements": ints(9, 4)}),
    ("topk", {"self": real(3, 24), "k": 3}),
    ("cumsum", {"self": real(3, 24), "dim": 1}),
    ("_unsafe_index.Tensor", {**matrix(), "indices": [ints(4, 5)]}),
    ("index_add", {**matrix(), "dim": 1, "index": ints(6, 5), "source": real(4, 5), "alpha": 2}),
    ("index_copy", {**matrix(), "dim": 0, "index": torch.tensor([3, 1]), "source": real(2, 6)}),
    (
        "scatter_reduce.two",
        {**matrix(), "dim": 1, "index": ints(6, 4, 3), "src": real(4, 3), "reduce": "amax"},
    ),
    ("arange.start_step", {"start": 2, "end": 20, "step": 3}),
    ("arange.start_step", {"start": -0.9, "end": 2.1, "step": 2.0, "dtype": torch.int64}),
    ("conv_transpose1d", {"input": ints(9, 2, 4, 6), "weight": ints(9, 4, 3, 2)}),
    ("pixel_shuffle", {"self": real(1, 4, 0, 2), "upscale_factor": 2}),
    ("linspace", {"start": 0, "end": 1, "steps": 7}),
    ("eye.m", {"n": 4, "m": 6}),
    ("scalar_tensor", {"s": 2.5}),
    ("full", {"size": [4, 6], "fill_value": 2.5}),
    *[(name, {"size": [4, 6]}) for name in ("zeros", "ones")],
    *[(name, {"input": image(1), "p": 0.5, "train": False}) for name in ("dropout", "feature_dropout")],
]


def saved():
    seed = {
        "philox_seed": torch.tensor(7),
        "philox_offset": torch.tensor(0),
        "dropout_p": 0.25,
        "is_causal": True,
    }
    return {**attention(), "out": real(2, 4, 5, 8), "logsumexp": real(2, 4, 5) + 4, **seed}


# These have no one answer, or no CPU kernel: only how many results each gives.
UNCHECKED = [
    *[(name, matrix(), 1) for name in "rand_like randn_like uniform normal_functional empty_like".split()],
    *[(name, matrix(), 1) for name in "_conj log_normal exponential bernoulli bernoulli_.float".split()],
    *[(name, {**matrix(), "p": 0.3}, 1) for name in ("geometric", "bernoulli.p")],
    *[(name, {"size": [4, 6]}, 1) for name in ("rand", "randn", "empty.memory_format")],
    ("randint", {"high": 9, "size": [4, 6]}, 1),
    ("randint_like", {**matrix(), "high": 9}, 1),
    ("normal.float_float", {"mean": 1, "std": 2, "size": [4, 6]}, 1),
    ("normal.Tensor_Tensor", {"mean": real(4, 6), "std": positive(6)}, 1),
    *[
        ("multinomial", {"self": positive(4, 6), "num_samples": 3, "replacement": flag}, 1)
        for flag in (False, True)
    ],
    ("native_dropout", {"input": real(4, 6), "p": 0.5, "train": True}, 2),
    ("rrelu_with_noise", {**matrix(), "noise": real(4, 6), "training": True}, 1),
    ("rrelu_with_noise_functional", {**matrix(), "noise": real(4, 6), "training": True}, 2),
    ("new_empty", {**matrix(), "size": [2, 3]}, 1),
    ("new_empty_strided", {**matrix(), "size": [2, 3], "stride": [3, 1]}, 1),
    ("empty_strided", {"size": [2, 3], "stride": [3, 1]}, 1),
    ("empty_permuted", {"size": [2, 3], "physical_layout": [0, 1]}, 1),
    ("linalg_eigh", {"self": definite()}, 2),
    ("linalg_svd", {"A": real(3, 4, 2)}, 3),
    ("_scaled_dot_product_flash_attention", {**attention(), "dropout_p": 0.25}, 9),
    ("_scaled_dot_product_cudnn_attention", {**attention(), "compute_log_sumexp": True}, 9),
    (
        "_scaled_dot_product_efficient_attention",
        {**attention(), "attn_bias": real(5, 6), "compute_log_sumexp": True},
        4,
    ),
    *[
        (
            f"_scaled_dot_product_{kernel}_attention_backward",
            {**saved(), "grad_out": real(2, 4, 5, 8), "max_q": 5, "max_k": 6},
            3,
        )
        for kernel in ("flash", "cudnn")
    ],
    (
        "_scaled_dot_product_efficient_attention_backward",
        {
            **saved(),
            "grad_out_": real(2, 4, 5, 8),
            "attn_bias": real(2, 1, 5, 6),
            "grad_input_mask": [True] * 4,
        },
        4,
    ),
]


def scaled_product():
    a, b = (real(*shape).to(torch.float8_e4m3fn) for shape in ((4, 6), (6, 5)))
    scales = {"scale_a": positive(4, 1), "scale_b": positive(1, 5)}
    expected = a.float() @ b.float() * scales["scale_a"] * scales["scale_b"]
    return "_scaled_mm", {"self": a, "mat2": b, **scales, "out_dtype": torch.float32}, 1, [expected]


def grouped_products():
    groups = [slice(0, 2), slice(2, 2), slice(2, 6)]
    rows, columns, stack = real(6, 4), real(4, 6), real(3, 4, 4)
    for a, b, expected in [
        (rows, stack, torch.cat([rows[part] @ stack[g] for g, part in enumerate(groups)])),
        (stack, columns, torch.cat([stack[g] @ columns[:, part] for g, part in enumerate(groups)], 1)),
        (columns, rows, torch.stack([columns[:, part] @ rows[part] for part in groups])),
    ]:
        offsets = torch.tensor([part.stop for part in groups], dtype=torch.int32)
        yield "_grouped_mm", {"self": a, "mat2": b, "offs": offsets}, 1, [expected]


def rms_norm_backward():
    x, weight, upstream = image(1).requires_grad_(), real(6).requires_grad_(), image(1)
    expected = torch.autograd.grad(torch.rms_norm(x, [6], weight, 0.1), [x, weight], upstream)
    rstd = (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()
    arguments = {"grad_out": upstream, "input": x, "normalized_shape": [6], "rstd": rstd, "weight": weight}
    return "_fused_rms_norm_backward", {**arguments, "output_mask": [True, True]}, 2, expected


def biased_attention():
    q, k, v, bias = (tensor.requires_grad_() for tensor in (*attention().values(), real(2, 1, 5, 6)))
    scores = q @ k.repeat_interleave(2, 1).mT / math.sqrt(8) + bias
    out, upstream = scores.softmax(-1) @ v.repeat_interleave(2, 1), real(2, 4, 5, 8)
    inputs = {"query": q, "key": k, "value": v, "attn_bias": bias}
    name = "_scaled_dot_product_efficient_attention"
    yield name, {**inputs, "compute_log_sumexp": True}, 4, [out]
    kept = {
        **saved(),
        **inputs,
        "out": out,
        "logsumexp": scores.logsumexp(-1),
        "dropout_p": 0,
        "is_causal": False,
    }
    arguments = {**kept, "grad_out_": upstream, "grad_input_mask": [True] * 4}
    yield name + "_backward", arguments, 4, torch.autograd.grad(out, [q, k, v, bias], upstream)


# PyTorch runs these only on a GPU, so their values come from their definitions.
BY_DEFINITION = [scaled_product(), *grouped_products(), rms_norm_backward(), *biased_attention()]


def scattered_rows():
    """The masks are of whole rows, of columns and of elements. Each source has more than is taken."""
    for shape, source in [((4, 3, 1), (12, 6)), ((6,), (75,)), ((4, 3, 6), (4, 3, 6)), ((4, 1, 1), (75,))]:
        mask = real(*shape) > 0
        yield "masked_scatter", {"self": real(4, 3, 6), "mask": mask, "source": real(*source)}
        yield "masked_scatter_backward", {"grad_output": real(4, 3, 6), "mask": mask, "sizes": list(source)}


def complex_product():
    a, b = real(4, 6, 2), real(6, 2)
    expected = torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))
    return "dtplan::complex_mul", {"self": a, "other": b}, 1, [expected]


def flat(tensor):
    values = tensor.flatten().tolist()
    return [
        (float(f"{v:.7g}") if math.isfinite(v) else str(v)) if isinstance(v, float) else v for v in values
    ]


def case(name, arguments, result_count=None, results=()):
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    overload = overload or "default"
    tensors, op = {}, {"op": f"{namespace or 'aten'}.{packet}.{overload}", "inputs": {}, "attrs": {}}
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            tensors[key], op["inputs"][key] = value, key
        elif isinstance(value, list) and isinstance(value[0], torch.Tensor):
            op["inputs"][key] = [f"{key}_{index}" for index in range(len(value))]
            tensors.update(zip(op["inputs"][key], value, strict=True))
        else:
            op["attrs"][key] = str(value)[6:] if isinstance(value, torch.dtype) else value
    if result_count is None:
        made = getattr(getattr(aten, packet), overload)(**arguments)
        results = [torch.as_tensor(item) for item in (made if isinstance(made, list | tuple) else [made])]
    op["outputs"] = [f"y{index}" for index in range(result_count or len(results))]
    inputs = [{"name": key, "shape": list(t.shape), "dtype": str(t.dtype)[6:]} for key, t in tensors.items()]
    return {
        "id": op["op"],
        "graph": {
            "format": "dtplan.graph/1",
            "inputs": inputs,
            "ops": [op],
            "outputs": [{"name": y} for y in op["outputs"]],
        },
        "inputs": {key: flat(tensor) for key, tensor in tensors.items()},
        "expected": {f"y{index}": flat(tensor) for index, tensor in enumerate(results)},
    }


def main():
    kept = {}
    with gzip.open(sys.argv[1], "rt") as lines:
        for line in sorted(lines, key=lambda line: abs(len(line) - 1500), reverse=True):
            kept[json.loads(line)["graph"]["ops"][0]["op"]] = json.loads(line)
    cases = [kept[name] for name in sorted(kept)] + [
        case(*call) for call in CHECKED + UNCHECKED + BY_DEFINITION
    ]
    cases += [case(*call) for call in (("_neg_view", matrix()), *scattered_rows(), complex_product())]
    cases += [case(*call) for call in attention_cases(real)]
    cases += exchange_cases()
    text = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in cases)
    Path(__file__).with_name("op_cases.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
