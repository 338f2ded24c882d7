"""Converts a checkpoint and runs its model.onnx with onnxruntime alone."""

import json

import numpy as np
import pytest

from gruserve import convert_checkpoint
from gruserve.bundle import open_bundle
from gruserve.bundle.laws import Runs
from gruserve.conversion.verify.written import open_written
from tests.support.paths import CHECKPOINTS


class Converted:
    def __init__(self, source, folder, **options):
        self.report = convert_checkpoint(source, folder, **options)
        self.folder = folder
        self.manifest = open_bundle(folder).manifest
        self.signature = self.manifest.signature
        self.run = open_written(folder / "model.onnx", self.signature)

    def typed(self, inputs):
        return [np.asarray(x, tensor.dtype) for tensor, x in zip(self.signature.inputs, inputs, strict=True)]

    def predict(self, *inputs):
        return Runs(self.signature, self.run).whole(self.typed(inputs))

    def stream(self, inputs, plans):
        return in_steps(self.signature, self.run, self.typed(inputs), plans)


def in_steps(signature, run, inputs, plans):
    """Row r is cut into steps of the lengths in plans[r]. Steps of one length share a call, in any phase."""
    plans = [list(plan) for plan in plans]
    state = {t.name: np.zeros((len(plans), *t.shape[1:]), t.dtype) for t in signature.state}
    done = [0] * len(plans)
    pieces = [[[] for _ in plans] for _ in signature.outputs]
    while any(plans):
        size = next(plan[0] for plan in plans if plan)
        rows = [row for row, plan in enumerate(plans) if plan[:1] == [size]]
        feeds = {name: value[rows] for name, value in state.items()}
        for tensor, x in zip(signature.inputs, inputs, strict=True):
            parts = [x.take([row], tensor.batch_axis) for row in rows]
            if tensor.time_axis is not None:
                spans = [range(done[row], done[row] + size) for row in rows]
                parts = [part.take(span, tensor.time_axis) for part, span in zip(parts, spans, strict=True)]
            feeds[tensor.name] = np.concatenate(parts, tensor.batch_axis)
        results = dict(zip(signature.gives, run(feeds), strict=True))
        for name, value in state.items():
            value[rows] = results[f"{name}_next"]
        for place, row in enumerate(rows):
            for tensor, found in zip(signature.outputs, pieces, strict=True):
                y = results[tensor.name].take([place], tensor.batch_axis)
                if tensor.pace:
                    count = tensor.pace.total(done[row] + size) - tensor.pace.total(done[row])
                    y = y.take(range(count), tensor.time_axis)
                found[row].append(y)
            done[row] += plans[row].pop(0)
    return [
        np.concatenate([p[-1] if t.time_axis is None else np.concatenate(p, t.time_axis) for p in found], t.batch_axis)
        for t, found in zip(signature.outputs, pieces, strict=True)
    ]


class Case:
    def __init__(self, name):
        self.name, self.folder = name, CHECKPOINTS / name
        self.info = json.loads((self.folder / "case.json").read_text())
        self.source = self.folder / self.info["source"]
        self.options = {
            key: self.folder / self.info[key] for key in ("architecture", "custom_objects") if key in self.info
        }

    def golden(self, prefix):
        with np.load(self.folder / "golden.npz") as arrays:
            return [arrays[key] for key in sorted(arrays) if key[0] == prefix and key[1:].isdigit()]

    def convert(self, folder, **options):
        return Converted(self.source, folder, **self.options, **options)


def keras_cases():
    """Those of stock layers that take numbers."""
    cases = [Case(file.parent.name) for file in sorted(CHECKPOINTS.glob("*/case.json"))]
    usable = [case for case in cases if case.info["family"] == "keras" and "refusal_names" not in case.info]
    return [case for case in usable if "text" not in case.name]


def convertible_cases():
    """As parameters of a test, marked with the extra that each needs."""
    for file in sorted(CHECKPOINTS.glob("*/case.json")):
        case = Case(file.parent.name)
        if "refusal_names" not in case.info:
            marks = {"tensorflow": pytest.mark.tensorflow, "torch": pytest.mark.torch}.get(case.info["family"], ())
            yield pytest.param(case, id=case.name, marks=marks)


def random_plans(rng, rows, frames):
    def plan():
        sizes = []
        while sum(sizes) < frames:
            sizes.append(min(int(rng.choice([1, 1, 2, 3, 5])), frames - sum(sizes)))
        return sizes

    return [plan() for _ in range(rows)]


def assert_close(got, expected, bound=2e-5):
    assert [np.shape(y) for y in got] == [np.shape(y) for y in expected]
    for y, want in zip(got, expected, strict=True):
        np.testing.assert_allclose(np.asarray(y, float), np.asarray(want, float), atol=bound, rtol=bound)
