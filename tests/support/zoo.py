"""Small bundles of every kind of signature, each with a plain NumPy function as the source of its numbers."""

import hashlib

import numpy as np
import onnx.parser

from gruserve.bundle import Manifest, Origin, Pace, Signature, Tensor, write_manifest
from gruserve.bundle.processing import InputProcessing, OutputProcessing, Processing, Scaler, Tokenizer
from tests.support import bundles

TABLE = np.array([[0.5, -1], [2, 3], [-4, 0.25], [7, 1], [1.5, -2]])
LOOK_UP = f"table = Constant<value = double[5, 2] {{{', '.join(map(str, TABLE.ravel().tolist()))}}}>()"
AXES = "zero = Constant<value_int = 0>() one = Constant<value_int = 1>() at0 = Constant<value_ints = [0]>() "
AXES += "at1 = Constant<value_ints = [1]>() at2 = Constant<value_ints = [2]>()"
SEQUENCE = Tensor("x", "float32", ("batch", "time", 3))
CENTER, SPREAD = np.array([1e6, 0, -5]), np.array([0.5, 2, 10])

frames = bundles.frames


def gru(x, seed=0, h=None):
    """For one row [time, 3]."""
    return bundles.evaluate(seed, np.asarray(x)[None], h)[0]


def tokens(ids, gain):
    sums = np.cumsum(TABLE[ids] * np.asarray(gain)[:, None], axis=1)
    return [sums.swapaxes(0, 1), sums[:, -1]]


def strided(x):
    return [x[:, 2::2]]


def ahead(x):
    return [np.cumsum(x[:, ::-1], axis=1)[:, ::-1]]


def fixed(x):
    return [np.cumsum(x, axis=2).sum(axis=2)]


def alone(x, keep):
    return [np.cumsum(x * keep[:, None], axis=0)]


def write(folder, signature, graph, reference, *probe, **fields):
    folder.mkdir(parents=True)
    text = f'<ir_version: 8, opset_import: ["": 17]> g {graph.replace("AXES", AXES).replace("LOOK_UP", LOOK_UP)}'
    (folder / "model.onnx").write_bytes(onnx.parser.parse_model(text).SerializeToString())
    arrays = {f"in{index}": array for index, array in enumerate(probe)}
    arrays |= {f"out{index}": array for index, array in enumerate(reference(*probe))}
    np.savez(folder / "probes.npz", **arrays)
    version = hashlib.sha256(folder.name.encode()).hexdigest()[:16]
    write_manifest(folder, Manifest(1, version, Origin("ONNX", "a test"), signature, (), 0, 2e-5, **fields))


def write_tokens(folder, vocabulary, **fields):
    """Token ids and a static input, float64, and an output whose time axis comes first."""
    signature = Signature(
        (Tensor("ids", "int32", ("batch", "time"), vocabulary=vocabulary), Tensor("gain", "float64", ("batch", 2))),
        (Tensor("sums", "float64", ("time", "batch", 2)), Tensor("last", "float64", ("batch", 2))),
        (Tensor("total", "float64", ("batch", 2)),),
    )
    graph = """(int32[B, T] ids, double[B, 2] gain, double[B, 2] total)
        => (double[T, B, 2] sums, double[B, 2] last, double[B, 2] total_next) { AXES LOOK_UP
        turned = Transpose(ids) found = Gather(table, turned) gained = Mul(found, gain) run = CumSum(gained, zero)
        sums = Add(run, total) end = Constant<value_int = -1>() last = Gather(sums, end)
        total_next = Identity(last) }"""
    write(folder, signature, graph, tokens, np.array([[1, 4, 0]], "int32"), np.array([[2.0, 3.0]]), **fields)


def write_strided(folder):
    """Puts out the third frame and every second one after it."""
    output = Tensor("y", "float32", ("batch", "time", 3), pace=Pace("seen", 3, 2))
    signature = Signature((SEQUENCE,), (output,), (Tensor("seen", "int64", ("batch", 1)),))
    graph = """(float[B, T, 3] x, int64[B, 1] seen) => (float[B, U, 3] y, int64[B, 1] seen_next) { AXES
        two = Constant<value_int = 2>() shape = Shape(x) length = Gather(shape, one) seen_next = Add(seen, length)
        odd = Mod(seen, two) early = Sub(two, seen) first = Max(odd, early) least = ReduceMin<keepdims = 0>(first)
        span = Sub(length, least) strides = Range(zero, span, two) places = Add(first, strides)
        end = Sub(length, one) inside = Min(places, end) column = Unsqueeze(inside, at2)
        wide = Constant<value_ints = [1, 1, 3]>() all = Expand(column, wide) y = GatherElements<axis = 1>(x, all) }"""
    write(folder, signature, graph, strided, frames())


def write_ahead(folder, **fields):
    signature = Signature(
        (Tensor("x", "float32", ("batch", "time", 3), min_frames=2),),
        (Tensor("y", "float32", ("batch", "time", 3)),),
        why_not_streaming="layer 'backward' reads future frames",
    )
    graph = "(float[B, T, 3] x) => (float[B, T, 3] y) { AXES y = CumSum<reverse = 1>(x, one) }"
    write(folder, signature, graph, ahead, frames(), **fields)


def write_fixed(folder):
    """Exactly four frames, along the last axis."""
    signature = Signature(
        (Tensor("x", "float32", ("batch", 3, 4), frame_axis=2),),
        (Tensor("y", "float32", ("batch", 3)),),
        why_not_streaming="layer 'flatten' needs all four frames",
    )
    graph = """(float[B, 3, 4] x) => (float[B, 3] y) { AXES
        two = Constant<value_int = 2>() sums = CumSum(x, two) y = ReduceSum<keepdims = 0>(sums, at2) }"""
    write(folder, signature, graph, fixed, frames(length=4).swapaxes(1, 2))


def write_alone(folder):
    """No batch axis, and two inputs on one clock, one of them bool."""
    signature = Signature(
        (Tensor("x", "float32", ("time", 3)), Tensor("keep", "bool", ("time",))),
        (Tensor("y", "float32", ("time", 3)),),
        (Tensor("total", "float32", ("batch", 3)),),
    )
    graph = """(float[T, 3] x, bool[T] keep, float[1, 3] total) => (float[T, 3] y, float[1, 3] total_next) { AXES
        ones = Cast<to = 1>(keep) column = Unsqueeze(ones, at1) kept = Mul(x, column) run = CumSum(kept, zero)
        y = Add(run, total) end = Constant<value_ints = [-1]>() total_next = Gather(y, end) }"""
    write(folder, signature, graph, alone, frames()[0], np.array([True, False, True, True, False]))


def write_zoo(folder):
    bundles.write_bundle(folder / "gru")
    bundles.write_bundle(folder / "twin", seed=1)
    write_tokens(folder / "tokens", 5)
    # Nothing says that its tokens are bounded, so a large one fails inside the graph.
    write_tokens(folder / "picky", None)
    write_strided(folder / "strided")
    write_ahead(folder / "ahead")
    write_ahead(folder / "windowed", processing=Processing(window=3))
    write_fixed(folder / "fixed")
    write_alone(folder / "alone")
    sensors = Processing(
        inputs=(InputProcessing("x", ("a", "b", "c"), Scaler(tuple(CENTER.tolist()), tuple(SPREAD.tolist()))),),
        outputs=(OutputProcessing("y", labels=("n", "e", "s", "w"), scaler=Scaler((10.0,), (2.0,))),),
    )
    bundles.write_bundle(folder / "sensors", processing=sensors, version="5" * 16)
    words = Tokenizer((("good", 1), ("bad", 2), ("film", 3)), "!", " ", True, False)
    write_tokens(folder / "words", 5, processing=Processing(inputs=(InputProcessing("ids", tokenizer=words),)))
    return folder
