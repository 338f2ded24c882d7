"""Small ONNX graphs written as text, and ways to run them and what they are converted to."""

import re
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx import numpy_helper, parser

from tests.support.paths import CHECKPOINTS
from tests.support.running import in_steps, random_plans

GRU_WEIGHTS = {"W": (1, 12, 3), "R": (1, 12, 4), "B": (1, 24)}
GRU = "GRU<hidden_size=4, linear_before_reset=1>"
# From x [batch, time, 3] to s [batch, time, 4] and h [1, batch, 4].
ENCODER = f"""
    t = Transpose<perm=[1,0,2]>(x)
    ys, h = {GRU}(t, W, R, B)
    squeezed = Squeeze(ys, {{1}})
    s = Transpose<perm=[1,0,2]>(squeezed)
"""


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(dtype)


def graph(inputs, outputs, body, opset=17, dtype=np.float32, **weights):
    """`{1,2}` in the body is a constant vector of int64. A weight is an array, or a shape to fill at random."""
    arrays = {
        name: random(*given, seed=index, dtype=dtype) if isinstance(given, tuple) else np.asarray(given)
        for index, (name, given) in enumerate((GRU_WEIGHTS | weights).items())
        if re.search(rf"\b{name}\b", body)
    }

    def constant(match):
        arrays[name := f"constant{len(arrays)}"] = np.array(match[1].split(","), np.int64)
        return name

    body = re.sub(r"\{([-\d,]+)\}", constant, body)
    imports = f'"": {opset}' + ', "my.ops": 1' * ("my.ops" in body)
    model = parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> g ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_onnx(model, *arrays):
    return session_of(model).run(None, {value.name: x for value, x in zip(model.graph.input, arrays, strict=True)})


def assert_same(got, wanted, tolerance=2e-5):
    assert [np.shape(each) for each in got] == [np.shape(each) for each in wanted]
    for one, other in zip(got, wanted, strict=True):
        assert_allclose(np.asarray(one, float), np.asarray(other, float), rtol=tolerance, atol=tolerance)


def golden(case):
    with np.load(CHECKPOINTS / case / "golden.npz") as arrays:
        return [[arrays[key] for key in sorted(arrays) if re.fullmatch(rf"{side}\d", key)] for side in "xy"]


def whole(signature, run, arrays):
    """`run` takes and gives arrays by name."""
    return chunked(signature, run, arrays, cuts=None)


def chunked(signature, run, arrays, cuts=(1, 3, 4)):
    rows = arrays[0].shape[signature.inputs[0].batch_axis or 0]
    state = {tensor.name: np.zeros((rows, *tensor.shape[1:]), tensor.dtype) for tensor in signature.state}
    steps = []
    for start, end in pairwise([0, *(cuts or ()), None]):
        feeds = {
            tensor.name: x if tensor.time_axis is None else x[(slice(None),) * tensor.time_axis + (slice(start, end),)]
            for tensor, x in zip(signature.inputs, arrays, strict=True)
        }
        steps.append(run(feeds | state))
        state = {name: steps[-1][f"{name}_next"] for name in state}
    return [
        steps[-1][t.name] if t.time_axis is None else np.concatenate([step[t.name] for step in steps], t.time_axis)
        for t in signature.outputs
    ]


class Converted:
    def __init__(self, imported, folder):
        self.imported, self.program, self.signature = imported, imported.model, imported.model.signature
        self.program.write(folder)
        self.file = folder / "model.onnx"
        self.model = onnx.load(self.file)
        onnx.checker.check_model(self.model)
        self._session = session_of(self.model)
        assert [value.name for value in self.model.graph.input] == self.signature.takes

    @property
    def shapes(self):
        return [tensor.shape for tensor in self.signature.inputs + self.signature.outputs]

    def run(self, feeds):
        return dict(zip(self.signature.gives, self._session.run(self.signature.gives, feeds), strict=True))

    def whole(self, *arrays):
        return whole(self.signature, self.run, arrays)

    def chunked(self, *arrays):
        assert self.signature.streams, self.signature.why_not_streaming
        return chunked(self.signature, self.run, arrays)

    def out_of_step(self, x):
        """Each row is cut in its own way."""
        assert self.signature.streams, self.signature.why_not_streaming
        tensor = self.signature.inputs[0]
        plans = random_plans(np.random.default_rng(0), x.shape[tensor.batch_axis], x.shape[tensor.time_axis])
        return in_steps(self.signature, lambda feeds: self.run(feeds).values(), [x], plans)

    def assert_matches_its_reference(self):
        (reference,) = self.imported.references
        arrays = self.program.draw(reference.rows or 3, reference.frames or 9)
        assert_same(self.whole(*arrays), reference.run(arrays))
