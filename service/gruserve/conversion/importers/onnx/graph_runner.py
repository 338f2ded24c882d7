"""Runs candidate graphs in the sandbox, and compares what they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from gruserve.bundle import Array
from gruserve.bundle.closeness import FLOAT32_BOUND, difference
from gruserve.bundle.laws import Predict
from gruserve.conversion.importers.onnx import runtime
from gruserve.conversion.importers.onnx.flow import Flow
from gruserve.conversion.importers.onnx.flow_rules import follow
from gruserve.conversion.importers.onnx.ports import Port, Sizes, Values, declare_ports, draw
from gruserve.conversion.importers.onnx.sandbox import Failed, Sandbox
from gruserve.conversion.onnx.edit import copy_of


@dataclass(frozen=True)
class Source:
    """What the graph was exported from. It takes and gives arrays in the graph's order.

    any_size: it is the model's own code, and so can tell what is right for sizes that the graph never saw.
    """

    name: str
    run: Predict
    any_size: bool = False


@dataclass
class GraphRunner:
    sandbox: Sandbox
    scratch: Path
    judge: Source | None = None
    values: Values = Values.ONES
    carried: frozenset[str] = frozenset()

    def draw(self, ports: Sequence[Port], sizes: Sizes) -> dict[str, Array]:
        return draw(ports, sizes, self.values)

    def run(self, model: ModelProto, feeds: dict[str, Array]) -> list[Array]:
        return self.sandbox.call(runtime.run, model.SerializeToString(), self.scratch, feeds)

    def follow(self, model: ModelProto, feeds: dict[str, Array]) -> Flow:
        trace = self.sandbox.call(runtime.trace, model.SerializeToString(), self.scratch, feeds)
        return follow(model.graph, trace, self.carried)

    def attempt(self, model: ModelProto, feeds: dict[str, Array], judge_may_fail: bool = False) -> list[Array] | None:
        """The outputs, unless the graph fails, gives an empty one, or the judge fails or contradicts it."""
        try:
            outputs = self.run(model, feeds)
        except Failed:
            return None
        if self.judge:
            if (wanted := self._judged(feeds)) is None:
                return outputs if judge_may_fail else None
            if not agree(
                [np.squeeze(each) for each in outputs], [np.squeeze(each) for each in wanted], 10 * FLOAT32_BOUND
            ):
                return None
        return outputs if all(output.size for output in outputs) else None

    def judge_accepts(self, feeds: dict[str, Array]) -> bool:
        return self.judge is None or self._judged(feeds) is not None

    def _judged(self, feeds: dict[str, Array]) -> list[Array] | None:
        try:
            return self.judge.run(list(feeds.values())) if self.judge else None
        except Exception:
            return None


def agree(got: Sequence[Array] | None, wanted: Sequence[Array] | None, tolerance: float = FLOAT32_BOUND) -> bool:
    if got is None or wanted is None:
        return False
    # The least difference can tip the rounding to float16.
    is_half = any(each.dtype == np.float16 for each in wanted)
    return difference(got, wanted, by_largest=True) <= max(tolerance, is_half * float(np.finfo(np.float16).eps))


def taking(model: ModelProto, ports: Sequence[Port]) -> ModelProto:
    model = copy_of(model)
    declare_ports(model.graph.input, ports)
    return model
