"""Products, convolutions, pools and normalisation."""

import math
from functools import partial
from typing import Any

import numpy as np

from gruserve.conversion.importers.torch.aten.reductions import moments, reduced
from gruserve.conversion.importers.torch.aten.values import RANDOM, RULES, Size, Untranslatable, Value, Writer, rule

RULES["matmul"] = lambda b, x, other: b.op("MatMul", b.of(x), b.of(other))
RULES["mm"] = RULES["bmm"] = lambda b, x, mat2: b.op("MatMul", b.of(x), b.of(mat2))


@rule("addmm")
def _addmm(b: Writer, x: Value, mat1: Value, mat2: Value, beta: float, alpha: float) -> str:
    product = b.op("MatMul", b.of(mat1), b.of(mat2))
    return b.op("Add", *(y if times == 1 else b.f("Mul", y, times) for y, times in ((product, alpha), (b.of(x), beta))))


@rule("einsum")
def _einsum(b: Writer, equation: str, tensors: list[Value], **_: Any) -> str:
    equation = equation.replace(" ", "")
    if "->" not in equation:
        once = sorted(letter for letter in set(equation) if letter.isalpha() and equation.count(letter) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    return b.op("Einsum", *map(b.like, tensors), equation=equation)


@rule("linear")
def _linear(b: Writer, x: Value, weight: Value, bias: Value | None) -> str:
    if weight.is_constant:
        matrix = b.once((weight, "transposed"), lambda: b.constant(weight.array().T))
    else:
        matrix = b.transpose(weight.name, *reversed(range(weight.rank)))
    y = b.op("MatMul", b.of(x), matrix)
    return b.op("Add", y, b.of(bias)) if bias else y


@rule("scaled_dot_product_attention")
def _attention(
    b: Writer, query: Value, key: Value, value: Value, attn_mask: Value | None, dropout_p: float, is_causal: bool,
    scale: float | None = None, **_: Any,
) -> str:  # fmt: skip
    if dropout_p:
        raise Untranslatable(RANDOM)
    f, keys = b.f, b.move_axis(b.of(key), key.rank, key.rank - 1, key.rank - 2)
    scores = f("Mul", f("MatMul", b.of(query), keys), scale or 1 / math.sqrt(query.shape[-1]))
    if is_causal:
        rows, columns = (b.arange(b.vector([each.shape[-2]])) for each in (query, key))
        scores = f("Where", b.op("Less", b.unsqueeze(rows, 1), columns), -math.inf, scores)
    if attn_mask:
        mask = b.of(attn_mask)
        scores = f("Where", mask, scores, -math.inf) if attn_mask.dtype == bool else f("Add", scores, mask)
    return f("MatMul", b.op("Softmax", scores, axis=b.result.rank - 1), b.of(value))


def _each(values: Any, count: int) -> list[Any]:
    return (list(values) if isinstance(values, list) else [values]) * (count // np.size(values))


@rule("convolution _convolution")
def _convolution(
    b: Writer, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int, **_: Any,
) -> str:  # fmt: skip
    count = weight.rank - 2
    lists = {"strides": stride, "pads": padding, "dilations": dilation} | (
        {"output_padding": output_padding} if transposed else {}
    )
    settings = {name: [int(n) for n in _each(given, count)] * (1 + (name == "pads")) for name, given in lists.items()}
    operands = (b.of(each) for each in (x, weight, bias) if each)
    return b.op("ConvTranspose" if transposed else "Conv", *operands, group=int(groups), **settings)


def _pool(
    kind: str, count: int, b: Writer, x: Value, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
    dilation: Any = 1, count_include_pad: bool = True, divisor_override: int | None = None,
) -> str:  # fmt: skip
    kernel, name = _each(kernel_size, count), b.of(x)
    strides, pads, dilations = _each(stride or kernel, count), _each(padding, count), _each(dilation, count)
    if divisor_override:
        raise Untranslatable("pools with divisor_override; multiply the result instead")
    for at, axis in enumerate(range(x.rank - count, x.rank)):
        if kernel[at] == x.shape[axis] and not isinstance(kernel[at], int) and not pads[at]:
            name, kernel[at], strides[at] = reduced(b, f"Reduce{kind}", name, [axis], True), 1, 1
    if set(kernel + strides) == {1}:
        return name
    settings: dict[str, Any] = {"kernel_shape": list(map(int, kernel)), "strides": list(map(int, strides))}
    settings |= {"pads": pads * 2, "ceil_mode": int(ceil_mode)}
    settings |= {"dilations": dilations} if kind == "Max" else {"count_include_pad": int(count_include_pad)}
    added = [0] * (x.rank == count + 1)
    return b.squeeze(b.op("MaxPool" if kind == "Max" else "AveragePool", b.unsqueeze(name, *added), **settings), *added)


def _adaptive_pool(kind: str, count: int, b: Writer, x: Value, output_size: Any) -> str:
    name = b.of(x)
    for axis, wanted in zip(range(x.rank - count, x.rank), _each(output_size, count), strict=True):
        size: Size = x.shape[axis]
        if wanted == 1:
            name = reduced(b, f"Reduce{kind}", name, [axis], True)
        elif wanted != size:
            bounds = ((at * int(size) // wanted, -(-(at + 1) * int(size) // wanted)) for at in range(wanted))
            parts = (reduced(b, f"Reduce{kind}", b.slice(name, axis, *each), [axis], True) for each in bounds)
            name = b.op("Concat", *parts, axis=axis)
    return name


for _count in (1, 2, 3):
    RULES[f"max_pool{_count}d"] = RULES[f"max_pool{_count}d_with_indices"] = partial(_pool, "Max", _count)
    RULES[f"avg_pool{_count}d"] = partial(_pool, "Mean", _count)
    RULES[f"adaptive_max_pool{_count}d"] = partial(_adaptive_pool, "Max", _count)
    RULES[f"adaptive_avg_pool{_count}d"] = RULES[f"_adaptive_avg_pool{_count}d"] = partial(
        _adaptive_pool, "Mean", _count
    )


def _resize(
    mode: str,
    b: Writer,
    x: Value,
    output_size: Any,
    scale_factors: Any = None,
    align_corners: Any = None,
    **scales: Any,
) -> str:
    given = scale_factors or [scale for scale in scales.values() if scale]
    target = [b.constant([1, 1, *given], np.float32)] if given else ["", b.vector([*x.shape[:2], *output_size])]
    places = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    return b.op("Resize", b.of(x), "", *target, mode=mode, coordinate_transformation_mode=places, nearest_mode="floor")


RULES |= {f"upsample_nearest{count}d": partial(_resize, "nearest") for count in (1, 2, 3)}
RULES |= {f"upsample_{name}d": partial(_resize, "linear") for name in ("linear1", "bilinear2", "trilinear3")}


def _standardised(b: Writer, x: Value, axes: list[int], eps: float, weight: Value | None, bias: Value | None) -> str:
    variance, mean = moments(b, x, axes)
    y = b.f("Div", b.f("Sub", b.of(x), mean), b.f("Sqrt", b.f("Add", variance, eps)))
    for op, given in (("Mul", weight), ("Add", bias)):
        y = b.op(op, y, b.unsqueeze(b.of(given), *range(1, x.rank - 1))) if given else y
    return y


@rule("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(
    b: Writer, x: Value, weight: Value | None, bias: Value | None, eps: float, running_mean: Value | None = None,
    running_var: Value | None = None, training: bool = False, **_: Any,
) -> str:  # fmt: skip
    if training or not running_mean:
        return _standardised(b, x, [0, *range(2, x.rank)], eps, weight, bias)
    scale, shift = (b.like(given or np.full(int(x.shape[1]), usual)) for given, usual in ((weight, 1), (bias, 0)))
    return b.op("BatchNormalization", b.of(x), scale, shift, b.like(running_mean), b.like(running_var), epsilon=eps)


@rule("instance_norm")
def _instance_norm(b: Writer, x: Value, use_input_stats: bool, **args: Any) -> str:
    if not use_input_stats:
        return str(_batch_norm(b, x, **args))
    return _standardised(b, x, list(range(2, x.rank)), args["eps"], args["weight"], args["bias"])


@rule("group_norm native_group_norm")
def _group_norm(b: Writer, x: Value, weight: Value | None, bias: Value | None, eps: float, **args: Any) -> str:
    groups = args.get("num_groups") or args["group"]
    shape = [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]]
    grouped = b.named(b.op("Reshape", b.of(x), b.vector(shape)), shape)
    y = b.op("Reshape", _standardised(b, grouped, list(range(2, x.rank + 1)), eps, None, None), b.vector(x.shape))
    for op, given in (("Mul", weight), ("Add", bias)):
        y = b.op(op, y, b.unsqueeze(b.of(given), *range(1, x.rank - 1))) if given else y
    return y


@rule("layer_norm native_layer_norm")
def _layer_norm(
    b: Writer, x: Value, normalized_shape: list[Size], weight: Value | None, bias: Value | None, eps: float, **_: Any
) -> str:
    axes = list(range(x.rank - len(normalized_shape), x.rank))
    if not weight or x.dtype == np.float64:
        y = _standardised(b, x, axes, eps, None, None)
        y = b.op("Mul", y, b.of(weight)) if weight else y
        return b.op("Add", y, b.of(bias)) if bias else y
    return b.op("LayerNormalization", *(b.of(each) for each in (x, weight, bias) if each), axis=axes[0], epsilon=eps)
