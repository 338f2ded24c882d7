"""Complex numbers, each as a real and an imaginary tensor, and Fourier transforms as products with their basis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.importers.torch.aten.pointwise import atan2
from gruserve.conversion.importers.torch.aten.values import RULES, Size, Untranslatable, Value, Writer

Pair = tuple[str, str]
# Linear in all their complex operands together, so each part goes through alone.
_PARTWISE = set(
    """view reshape _unsafe_view flatten squeeze unsqueeze transpose t permute expand repeat select slice
    select_scatter slice_scatter cat stack flip roll unfold pad constant_pad_nd index index_select gather
    index_put copy to _to_copy type_as add sub rsub neg sum mean cumsum where masked_fill fill full zeros
    zeros_like new_zeros empty empty_like new_empty zero""".split()
)
_OPERANDS = ("x", "other", "src", "value", "values", "fill_value", "tensors")
# Linear in each of two operands.
_PRODUCTS = {"mul": "other", "matmul": "other", "mm": "mat2", "bmm": "mat2"}


def involves_complex(b: Writer, args: dict[str, Any]) -> bool:
    flat = [item for value in args.values() for item in (value if isinstance(value, list) else [value])]
    return any(isinstance(each, Value) and each.dtype.kind == "c" for each in (*flat, b.result))


def translate_complex(b: Writer, op: str, args: dict[str, Any]) -> Value | str:
    result = b.result
    b.result = real = replace(result, tensor=result.tensor.real)
    if op in _PARTWISE:
        found: Any = tuple(
            RULES[op](b, **args | {key: _part(b, args[key], at) for key in _OPERANDS if key in args}) for at in (0, 1)
        )
        found = found if result.dtype.kind == "c" else found[0]
    elif op in _PRODUCTS:
        found = _product(b, lambda x, other: RULES[op](b, x, other), args["x"], args[_PRODUCTS[op]])
    elif op in COMPLEX_RULES:
        found = COMPLEX_RULES[op](b, **args)
    else:
        raise Untranslatable(f"uses {op} on complex numbers; work on their .real and .imag")
    if not isinstance(found, tuple):
        return found  # type: ignore[no-any-return]
    one, other = (each if isinstance(each, Value) else replace(real, name=each) for each in found)
    return replace(result, parts=(one, other))


def _part(b: Writer, x: Any, at: int) -> Any:
    if isinstance(x, list):
        return [_part(b, each, at) for each in x]
    if not isinstance(x, Value):
        return x if x is None else (x.real, x.imag)[at] if isinstance(x, complex) else 0 if at else x
    if x.parts:
        return x.parts[at]
    if x.is_constant:
        whole = x.tensor.resolve_conj() if x.dtype.kind == "c" else x.tensor + 0j
        return Value(whole.imag if at else whole.real, x.shape)
    return b.named(b.filled(0, x.shape), x.shape) if at else x


def _parts(b: Writer, x: Any) -> Pair:
    return b.like(_part(b, x, 0)), b.like(_part(b, x, 1))


def _is_real(x: Any) -> bool:
    return x.dtype.kind != "c" if isinstance(x, Value) else not isinstance(x, complex)


def _product(b: Writer, times: Callable[[Any, Any], str], x: Any, y: Any) -> Pair:
    if _is_real(x) or _is_real(y):
        first, second = (times(*(each if _is_real(each) else _part(b, each, at) for each in (x, y))) for at in (0, 1))
        return first, second
    rr, ri, ir, ii = (times(_part(b, x, one), _part(b, y, other)) for one in (0, 1) for other in (0, 1))
    return b.op("Sub", rr, ii), b.op("Add", ri, ir)


def _power(b: Writer, x: Any) -> str:
    return b.op("Add", *(b.op("Mul", part, part) for part in _parts(b, x)))


def _angle(b: Writer, x: Value) -> str:
    real, imaginary = _parts(b, x)
    return atan2(b.f, imaginary, real)


def _polar(b: Writer, size: str, angle: str) -> Pair:
    return b.op("Mul", size, b.op("Cos", angle)), b.op("Mul", size, b.op("Sin", angle))


def _div(b: Writer, x: Any, other: Any, **_: Any) -> Pair:
    f, (real, imaginary), (c, d) = b.f, _parts(b, x), _parts(b, other)
    if _is_real(other):
        return f("Div", real, c), f("Div", imaginary, c)
    tops = f("Add", f("Mul", real, c), f("Mul", imaginary, d)), f("Sub", f("Mul", imaginary, c), f("Mul", real, d))
    return f("Div", tops[0], _power(b, other)), f("Div", tops[1], _power(b, other))


def _pow(b: Writer, x: Value, exponent: Any) -> Pair:
    if not _is_real(exponent):
        raise Untranslatable("raises to a complex power; write it with torch.exp")
    f, times = b.f, b.like(exponent)
    return _polar(b, f("Pow", f("Sqrt", _power(b, x)), times), f("Mul", _angle(b, x), times))


def _basis(size: int, count: int, scale: float) -> Array:
    """[frequency, sample]. Where the sine is zero it is exactly so, which decides the sign of a phase."""
    turns = np.outer(np.arange(count), np.arange(size)) % size
    basis: Array = np.cos(2 * np.pi * turns / size) - 1j * np.sin(2 * np.pi * turns / size) * (2 * turns % size != 0)
    return basis * scale


def _inverse_basis(size: int, count: int, scale: float) -> Array:
    """Of a real signal, each frequency but the first and the highest stands for two."""
    is_twice = (np.arange(count) > 0) & (2 * np.arange(count) < size) & (count < size)
    is_used = 2 * np.arange(count) <= size if count < size else True
    basis: Array = _basis(size, count, scale) * ((1 + is_twice) * is_used)[:, None]
    return basis


def _fft(is_inverse: bool, is_real: bool) -> Callable[..., Any]:
    def transform(b: Writer, x: Value, n: Size | None, dim: int, norm: str | None) -> Any:
        axis, given, wanted = dim % x.rank, int(x.shape[dim]), int(b.result.shape[dim])
        size = wanted if is_inverse else int(n or given)
        scale = size**-0.5 if norm == "ortho" else 1 / size if (norm == "forward") != is_inverse else 1
        if is_inverse and is_real:
            basis = _inverse_basis(size, size // 2 + 1, scale).conj()
        else:
            basis = _basis(size, wanted, scale).T
            basis = basis.conj() if is_inverse else basis
        basis = np.pad(basis[:given], [(0, max(0, given - len(basis))), (0, 0)])

        def times(part: Value, matrix: Array) -> str:
            product = b.op("MatMul", b.move_axis(b.like(part), x.rank, axis, x.rank - 1), b.like(matrix))
            return b.move_axis(product, x.rank, x.rank - 1, axis)

        if _is_real(x):
            parts = times(x, basis.real), times(x, basis.imag)
        else:
            rr, ri, ir, ii = (times(_part(b, x, at), matrix) for at in (0, 1) for matrix in (basis.real, basis.imag))
            parts = b.op("Sub", rr, ii), b.op("Add", ri, ir)
        return parts[0] if is_inverse and is_real else parts

    return transform


def _window(window: Value | None, length: int | None, size: int) -> Array:
    given = window.array() if window else np.ones(length or size)
    return np.pad(given, ((size - len(given)) // 2, (size - len(given) + 1) // 2))


def _stft(
    b: Writer, x: Value, n_fft: int, hop_length: int | None, win_length: int | None, window: Value | None,
    normalized: bool, onesided: bool | None, center: bool = False, pad_mode: str = "reflect", **_: Any,
) -> Pair:  # fmt: skip
    if not _is_real(x):
        raise Untranslatable("takes the STFT of a complex signal; take those of its .real and .imag")
    count, added = n_fft if onesided is False else n_fft // 2 + 1, [0] * (x.rank == 1)
    basis = _basis(n_fft, count, n_fft**-0.5 if normalized else 1) * _window(window, win_length, n_fft)
    signal = b.unsqueeze(b.of(x), *added, 1)
    if center:
        signal = b.op("Pad", signal, b.ints(*[0, 0, n_fft // 2] * 2), mode=pad_mode.replace("replicate", "edge"))
    both = b.op(
        "Conv", signal, b.like(np.concatenate([basis.real, basis.imag])[:, None]), strides=[hop_length or n_fft // 4]
    )
    return b.squeeze(b.slice(both, 1, 0, count), *added), b.squeeze(b.slice(both, 1, count), *added)


def _istft(
    b: Writer, x: Value, n_fft: int, hop_length: int | None, win_length: int | None, window: Value | None, center: bool,
    normalized: bool, length: Size | None, return_complex: bool, **_: Any,
) -> str:  # fmt: skip
    if return_complex:
        raise Untranslatable("asks istft for a complex signal; leave return_complex out")
    taper, strides, added = _window(window, win_length, n_fft), [hop_length or n_fft // 4], [0] * (x.rank == 2)
    basis = _inverse_basis(n_fft, int(x.shape[-2]), n_fft ** (-0.5 if normalized else -1)) * taper
    both = b.unsqueeze(b.op("Concat", *_parts(b, x), axis=x.rank - 2), *added)
    summed = b.op("ConvTranspose", both, b.like(np.concatenate([basis.real, basis.imag])[:, None]), strides=strides)
    weights = b.op("ConvTranspose", b.filled(1, [1, 1, x.shape[-1]]), b.like(taper[None, None] ** 2), strides=strides)
    signal, margin = b.squeeze(b.f("Div", summed, b.f("Max", weights, 1e-30)), *added, 1), n_fft // 2 * center
    axis = x.rank - 2
    if length is None:
        return b.slice(signal, axis, margin, -margin) if margin else signal
    signal = b.slice(signal, axis, margin)
    return b.op("Pad", signal, b.shape(*[0] * (2 * axis + 1), b.op("Sub", b.vector([length]), b.size(signal, axis))))


def _stacked(b: Writer, parts: Pair) -> str:
    return b.op("Concat", *(b.unsqueeze(part, b.result.rank - 1) for part in parts), axis=b.result.rank - 1)


COMPLEX_RULES: dict[str, Any] = {
    "complex": lambda b, real, imag: tuple(RULES["copy"](b, b.result, each) for each in (real, imag)),
    "polar": lambda b, abs, angle: _polar(b, b.of(abs), b.of(angle)),
    "view_as_complex": lambda b, x: tuple(b.pick(b.of(x), at, x.rank - 1) for at in (0, 1)),
    "view_as_real": lambda b, x: _stacked(b, _parts(b, x)),
    "real": lambda b, x: b.of(_part(b, x, 0)),
    "imag": lambda b, x: b.of(_part(b, x, 1)),
    "abs": lambda b, x: b.op("Sqrt", _power(b, x)),
    "angle": _angle,
    "exp": lambda b, x: _polar(b, b.op("Exp", b.of(_part(b, x, 0))), b.of(_part(b, x, 1))),
    "log": lambda b, x: (b.f("Mul", b.op("Log", _power(b, x)), 0.5), _angle(b, x)),
    "sqrt": lambda b, x: _pow(b, x, 0.5),
    "reciprocal": lambda b, x: _div(b, 1, x),
    "div": _div,
    "pow": _pow,
    "stft": _stft,
    "istft": _istft,
    "fft_fft": _fft(False, False),
    "fft_rfft": _fft(False, True),
    "fft_ifft": _fft(True, False),
    "fft_irfft": _fft(True, True),
} | dict.fromkeys(
    ("conj", "_conj", "conj_physical"), lambda b, x: (b.of(_part(b, x, 0)), b.op("Neg", b.of(_part(b, x, 1))))
)
RULES["stft"] = lambda b, **args: _stacked(b, _stft(b, **args))
RULES["real"] = RULES["conj"] = lambda b, x: b.of(x)
