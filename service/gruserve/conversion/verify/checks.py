"""Compares a bundle's graphs with what they must give, and refuses on a difference past the bound."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gruserve.bundle import Array
from gruserve.bundle.closeness import FLOAT32_BOUND, HALF_BOUND, difference
from gruserve.bundle.laws import Predict, Runs
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.ops.lookup import tokens_by_input
from gruserve.conversion.verify.probes import ROWS, candidates, check_size, frames_for, padding_values
from gruserve.conversion.verify.written import open_written
from gruserve.errors import GruserveError, Refusal

FLOAT64_BOUND = 1e-10
# Two float32 evaluations round differently, so either may be some times further from the truth than the other.
ROUNDING_MARGIN = 16
LOOSEST_BOUND = 1e-2
PLAIN = "a plain frame-by-frame evaluation in float64"


@dataclass(frozen=True)
class Check:
    """`difference` is the largest |got - expected| / (1 + |expected|)."""

    compared: str
    difference: float
    bound: float


class Verification:
    """`inputs` and `expected` become the bundle's probes. `graph` is the canonical form, if the program has one."""

    def __init__(self, program: Program, graph: Graph | None, references: list[Reference], written: Path) -> None:
        self.checks: list[Check] = []
        self._program, self._graph = program, graph
        frames = frames_for(program.signature)
        if graph:
            check_size(graph, ROWS, frames)
        runs = self._open(written)
        truth = partial(graph.evaluate, precision="float64") if graph else runs.whole
        self.inputs, self.expected = self._probe(truth, ROWS, frames)
        self.bound = self._bound(runs)
        for reference in references:
            inputs = self.inputs
            if reference.rows or reference.frames:
                inputs, _ = self._probe(truth, reference.rows or ROWS, reference.frames or frames)
            got, bound = partial(runs.whole, inputs), max(self.bound, reference.tolerance or 0)
            self._compare(f"{written.name} against {reference.name}", got, reference.run(inputs), bound)
        self._laws(written.name, runs, against=PLAIN if graph else None)

    def check_export(self, written: Path) -> None:
        self._laws(written.name, self._open(written), against=PLAIN if self._graph else "the bundle's own graph")

    def check_function(self, name: str, run: Predict) -> None:
        self._compare(f"{name} against {PLAIN}", partial(run, self.inputs), self.expected, self.bound)

    def _open(self, written: Path) -> Runs:
        try:
            return Runs(self._program.signature, open_written(written, self._program.signature))
        except GruserveError:
            raise
        except Exception as error:
            raise Refusal(f"the converted {written.name} does not load: {error}") from error

    def _laws(self, name: str, runs: Runs, against: str | None) -> None:
        for compared, run in (({f"against {against}": runs.whole} if against else {}) | runs.laws()).items():
            self._compare(f"{name} {compared}", partial(run, self.inputs), self.expected, self.bound)

    def _compare(self, compared: str, run: Callable[[], list[Array]], expected: list[Array], bound: float) -> None:
        try:
            found = difference(run(), expected)
        except Exception as error:
            raise Refusal(f"the check of {compared} could not run, so nothing was written: {error}") from error
        if not found <= bound:
            raise Refusal(f"the check of {compared} differs by {found:.2g}, past {bound:.2g}, so nothing was written")
        self.checks.append(Check(compared, found, bound))

    def _probe(self, run: Predict, rows: int, frames: int) -> tuple[list[Array], list[Array]]:
        cause = "its outputs are not finite"
        draw, signature = self._program.draw, self._program.signature
        paddings, tokens = (padding_values(self._graph), tokens_by_input(self._graph)) if self._graph else ([], {})
        for inputs in [draw(rows, frames)] if draw else candidates(signature, rows, frames, paddings, tokens):
            try:
                outputs = run(inputs)
            except Exception as error:
                cause = str(error)
                continue
            if all(np.all(np.abs(y) <= np.finfo(np.float32).max) for y in outputs):
                return inputs, outputs
        raise Refusal(f"the model gives no answer to any probe input, so it can't be checked: {cause}")

    def _bound(self, runs: Runs) -> float:
        """The laws' bound, or a multiple of the model's own rounding error where it magnifies that."""
        dtypes = {tensor.dtype for tensor in self._program.signature.outputs}
        base = HALF_BOUND if "float16" in dtypes else FLOAT64_BOUND if dtypes == {"float64"} else FLOAT32_BOUND
        rounding = 0.0
        with suppress(Exception):
            run = self._graph.evaluate if self._graph else runs.whole
            samples = [self.inputs, *([_nudged(x, towards) for x in self.inputs] for towards in (np.inf, -np.inf))]
            rounding = max(difference(run(inputs), self.expected) for inputs in samples)
        return max(base, min(ROUNDING_MARGIN * rounding, LOOSEST_BOUND))


def _nudged(x: Array, towards: float) -> Array:
    """One unit in the last place away, but for whole numbers, which may be ids or padding."""
    return np.where(x == np.round(x), x, np.nextafter(x, towards)).astype(x.dtype) if x.dtype.kind == "f" else x
