"""Compares a bundle's graphs with what they must give, and refuses on a difference past the bound."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gruserve.bundle import Array
from gruserve.conversion.exporters.trial import open_trial
from gruserve.conversion.graph.core import Graph
from gruserve.conversion.graph.program import Program, Reference
from gruserve.conversion.verify.laws import Runs
from gruserve.conversion.verify.probes import ROWS, candidates, check_size, frames_for, padding_values
from gruserve.errors import GruserveError, Refusal

FLOAT32_BOUND = 2e-5
FLOAT64_BOUND = 1e-10
HALF_BOUND = 1e-2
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


def difference(got: Sequence[Array], expected: Sequence[Array]) -> float:
    if [np.shape(x) for x in got] != [np.shape(x) for x in expected]:
        return float("inf")
    wide = [np.asarray(want, np.result_type(want, np.float64)) for want in expected]
    errors = [np.max(np.abs(x - want) / (1 + np.abs(want)), initial=0) for x, want in zip(got, wide, strict=True)]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


class Proof:
    """`inputs` and `expected` become the bundle's probes. `graph` is the canonical form, if the program has one."""

    def __init__(self, program: Program, graph: Graph | None, references: list[Reference], written: Path) -> None:
        self.checks: list[Check] = []
        self._program, self._graph = program, graph
        if graph:
            check_size(graph, ROWS, frames_for(program.signature))
        runs = self._open(written)
        truth = partial(graph.evaluate, precision="float64") if graph else runs.whole
        self.inputs, self.expected = self._probe(truth, ROWS, frames_for(program.signature))
        self.bound = self._bound(runs)
        for reference in references:
            inputs = self.inputs
            if reference.rows or reference.frames:
                inputs, _ = self._probe(
                    truth, reference.rows or ROWS, reference.frames or frames_for(program.signature)
                )
            got, bound = partial(runs.whole, inputs), max(self.bound, reference.tolerance or 0)
            self._compare(f"{written.name} against {reference.name}", got, reference.run(inputs), bound)
        self._laws(written.name, runs, against=PLAIN if graph else None)

    def check_export(self, written: Path) -> None:
        self._laws(written.name, self._open(written), against=PLAIN if self._graph else "the bundle's own graph")

    def check_function(self, name: str, run: Callable[[list[Array]], list[Array]]) -> None:
        self._compare(f"{name} against {PLAIN}", partial(run, self.inputs), self.expected, self.bound)

    def _open(self, written: Path) -> Runs:
        try:
            return Runs(self._program.signature, open_trial(written))
        except GruserveError:
            raise
        except Exception as error:
            raise Refusal(f"the converted {written.name} does not load: {error}") from error

    def _laws(self, name: str, runs: Runs, against: str | None) -> None:
        signature = self._program.signature
        ways = [(f"{name} against {against}", runs.whole)] if against else []
        ways += [(f"{name} in chunks against whole", runs.chunked)] if signature.streams else []
        ways += [(f"{name} row by row against batched", runs.alone)] if signature.batches else []
        for compared, run in ways:
            self._compare(compared, partial(run, self.inputs), self.expected, self.bound)

    def _compare(self, compared: str, run: Callable[[], list[Array]], expected: list[Array], bound: float) -> None:
        try:
            found = difference(run(), expected)
        except Exception as error:
            raise Refusal(f"the check of {compared} could not run, so nothing was written: {error}") from error
        if not found <= bound:
            raise Refusal(f"the check of {compared} differs by {found:.2g}, past {bound:.2g}, so nothing was written")
        self.checks.append(Check(compared, found, bound))

    def _candidates(self, rows: int, frames: int) -> Iterator[list[Array]]:
        if self._program.draw:
            return iter([self._program.draw(rows, frames)])
        return candidates(self._program.signature, rows, frames, padding_values(self._graph) if self._graph else [])

    def _probe(
        self, run: Callable[[list[Array]], list[Array]], rows: int, frames: int
    ) -> tuple[list[Array], list[Array]]:
        cause = "its outputs are not finite"
        for inputs in self._candidates(rows, frames):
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
