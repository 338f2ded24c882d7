"""Frees the batch and time axes of a graph as far as runs prove right, and measures the shapes of its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto

from gruserve.bundle import Array
from gruserve.conversion.importers.onnx.axes import choose_values, first_run, name_axes, places_of
from gruserve.conversion.importers.onnx.flow import Flow, Use
from gruserve.conversion.importers.onnx.framing import with_plain_framing
from gruserve.conversion.importers.onnx.free_sizes import with_free_sizes
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner, agree, taking
from gruserve.conversion.importers.onnx.ports import ANY, BATCH, TIME, Port, Sizes, Values, refuse_dtype
from gruserve.conversion.importers.onnx.sandbox import Failed
from gruserve.conversion.importers.onnx.wrap import Along, scanned
from gruserve.conversion.onnx.edit import title

_ROWS = 5
_POOL_ROWS = ("Reduce", "Softmax", "LogSoftmax", "DynamicQuantizeLinear", "CumSum", "MatMul", "Gemm", "Einsum")


@dataclass(frozen=True)
class Fitted:
    """sizes: some at which the source runs. by_habit: the axes that we freed, which the source takes at no other size.

    frame_axes: where frames run in the inputs whose length stays fixed.
    any_length: whether it takes every length from `min_frames` on, not only multiples or those up to a limit.
    freed_lengths: the one length that the file took on each clock that now takes any, with nothing to check it against.
    """

    model: ModelProto
    inputs: list[Port]
    sizes: Sizes
    outputs: list[Port] = field(default_factory=list)
    by_habit: frozenset[str] = frozenset()
    frame_axes: dict[str, int] = field(default_factory=dict)
    min_frames: Sizes = field(default_factory=dict)
    why_fixed_length: str | None = None
    why_not_batching: str | None = None
    row_by_row: bool = False
    any_length: bool = True
    freed_lengths: Sizes = field(default_factory=dict)

    @property
    def clocks(self) -> list[str]:
        return [name for name in self.sizes if name.startswith(TIME)]

    def renamed(self, names: dict[str, int | str]) -> "Fitted":
        """Gives axes another name, or a fixed size."""

        def change(ports: list[Port]) -> list[Port]:
            return [replace(p, dims=tuple(names.get(d, d) if isinstance(d, str) else d for d in p.dims)) for p in ports]

        sizes = {new: size for name, size in self.sizes.items() if isinstance(new := names.get(name, name), str)}
        inputs = change(self.inputs)
        return replace(self, model=taking(self.model, inputs), inputs=inputs, outputs=change(self.outputs), sizes=sizes)


def fit(runner: GraphRunner, model: ModelProto, declared: Sequence[Port], free_time: bool = True) -> Fitted:
    """free_time: whether a length that the file fixes may be freed."""
    flow = first_run(runner, model, declared)
    if free_time and (framed := with_plain_framing(runner, model, declared, flow)):
        fitted = _fit(runner, framed[0], declared, framed[1], free_time)
        # The source may take only whole numbers of frames.
        return replace(fitted, by_habit=fitted.by_habit | set(fitted.clocks))
    return _fit(runner, model, declared, flow, free_time)


def _fit(runner: GraphRunner, model: ModelProto, declared: Sequence[Port], flow: Flow, free_time: bool) -> Fitted:
    ports, sizes = name_axes(flow, declared)
    runner.values = choose_values(runner, model, ports, sizes)
    pairs = [pair for old, new in zip(declared, ports, strict=True) for pair in zip(old.dims, new.dims, strict=True)]
    stated_fixed = {new for old, new in pairs if isinstance(old, int) and isinstance(new, str) and not runner.judge}
    fitter = _Fitter(runner, flow, frozenset(stated_fixed), free_time)
    start = Fitted(taking(model, ports), ports, sizes)
    kept = fitter.settle(start, is_rewritten=False)
    if not kept.why_fixed_length and not kept.why_not_batching:
        return fitter.finish(kept)
    options = [kept]
    mended = replace(start, model=with_free_sizes(start.model, flow, places_of(ports, "")))
    # Wherever the original gives an answer, that is the answer.
    stated_free = [name for name in sizes if name not in stated_fixed]
    others = [sizes | {name: size} for name in stated_free for size in (sizes[name] + 1, 2 * sizes[name])]
    trials = [runner.draw(ports, each) for each in (sizes, *others)]
    answered = [(feeds, wanted) for feeds in trials if (wanted := runner.attempt(start.model, feeds))]
    if answered and all(agree(runner.attempt(mended.model, feeds), wanted) for feeds, wanted in answered):
        freed = fitter.settle(mended, is_rewritten=True)
        stuck = set(sizes) - set(kept.sizes) | ({BATCH} if kept.why_not_batching else set())
        options.append(freed if runner.judge else replace(freed, by_habit=freed.by_habit | stuck))
    best = min(options, key=lambda each: (bool(each.why_fixed_length), bool(each.why_not_batching)))
    explained = best.why_fixed_length and options[-1].why_fixed_length
    freed_lengths = {clock: best.sizes[clock] for clock in best.clocks if clock in best.by_habit}
    why_fixed = explained or best.why_fixed_length
    return fitter.finish(replace(best, why_fixed_length=why_fixed, freed_lengths=freed_lengths))


@dataclass(frozen=True)
class _Fitter:
    runner: GraphRunner
    flow: Flow
    stated_fixed: frozenset[str]
    free_time: bool

    def _attempt(self, fitted: Fitted, changes: Sizes) -> list[Array] | None:
        return self.runner.attempt(fitted.model, self.runner.draw(fitted.inputs, fitted.sizes | changes))

    def settle(self, fitted: Fitted, is_rewritten: bool) -> Fitted:
        """Fixes each axis of time, or of no known meaning, that doesn't work at other sizes."""
        clocks = fitted.clocks
        whys = {clock: self._why_fixed(fitted, clock, is_rewritten) for clock in clocks}
        if len(clocks) > 1 and any(whys.values()) and len({fitted.sizes[clock] for clock in clocks}) == 1:
            together = fitted.renamed(dict.fromkeys(clocks, clocks[0]))
            if not self._why_fixed(together, clocks[0], is_rewritten):
                fitted, whys = together, {}
        for clock, why in whys.items():
            if why:
                frame_axes = fitted.frame_axes | dict(places_of(fitted.inputs, clock))
                fitted = replace(fitted, frame_axes=frame_axes, why_fixed_length=why)
                fitted = fitted.renamed({clock: fitted.sizes[clock]})
        for name, size in fitted.sizes.items():
            if name.startswith(ANY) and not any(self._attempt(fitted, {name: n}) for n in (size + 1, 2 * size)):
                fitted = fitted.renamed({name: size})
        return replace(fitted, by_habit=self.stated_fixed, why_not_batching=self._why_not_batching(fitted))

    def _why_fixed(self, fitted: Fitted, clock: str, is_rewritten: bool) -> str | None:
        frames, places = fitted.sizes[clock], places_of(fitted.inputs, clock)
        fixed = f"the input {places[0].tensor!r} is fixed at {frames} frames"
        # Nothing says what the graph should give at another length, so no node may hold any trace of this one.
        unproven = not self.runner.judge and (is_rewritten or clock in self.stated_fixed)
        if unproven:
            others = {fitted.sizes[other] for other in fitted.clocks if other in self.stated_fixed}
            if node := self.flow.first_use(places, Use.TIES, Use.UNKNOWN):
                return f"{fixed} by {title(node)}"
            if not is_rewritten or not self.free_time or frames == 1 or len(others) > 1:
                return fixed
        for length in (frames + 1, 2 * frames + 3):
            feeds = self.runner.draw(fitted.inputs, fitted.sizes | {clock: length})
            if not self.runner.attempt(fitted.model, feeds):
                contradicted = self.runner.judge and self.runner.judge_accepts(feeds)
                if unproven or contradicted:
                    return fixed
                # A stride may ask for a multiple, or a table for a limit. A graph that is free by its word stays so.
                nearby = (n for n in (2 * frames, frames + 1, frames - 1) if n)
                return None if any(self._attempt(fitted, {clock: n}) for n in nearby) else fixed
            if unproven and (node := self.runner.follow(fitted.model, feeds).first_use(places, Use.TIES)):
                return f"{fixed} by {title(node)}"
        return None

    def _why_not_batching(self, fitted: Fitted) -> str | None:
        runner, flow = self.runner, self.flow
        axes = {port.name: axis for port in fitted.inputs if (axis := port.axis(BATCH)) is not None}
        if lacking := [port.name for port in fitted.inputs if port.name not in axes]:
            return f"the input {lacking[0]!r} has no batch axis"
        if runner.values is Values.ONES:
            return "it ran only on inputs of all ones, which can't show that its rows are independent"
        groups = {flow.group(place) for place in places_of(fitted.inputs, BATCH)}
        for node, root, use in flow.uses:
            pools = use is Use.MIXES and flow.group(root) in groups and node.op_type.startswith(_POOL_ROWS)
            # The longest of the rows' lengths only bounds a loop.
            if pools and (
                flow.trace[node.input[0]].dtype.kind != "i" or node.op_type not in ("ReduceMax", "ReduceMin")
            ):
                return f"{title(node)} combines the rows of a batch"
        feeds = runner.draw(fitted.inputs, fitted.sizes | {BATCH: _ROWS})
        rows = [{name: array.take([row], axes[name]) for name, array in feeds.items()} for row in range(_ROWS)]
        # Code that is written for one batch size may fail on others. Its rows are still independent if ours are.
        together = runner.attempt(fitted.model, feeds, judge_may_fail=True)
        alone = [got for row in rows if together and (got := runner.attempt(fitted.model, row, judge_may_fail=True))]
        if not together or len(alone) < _ROWS:
            return "it doesn't run with every number of rows"
        for value, whole, *parts in zip(fitted.model.graph.output, together, *alone, strict=True):
            axis = next((at for at, size in enumerate(parts[0].shape) if whole.shape[at : at + 1] != (size,)), None)
            if axis is None or whole.shape[axis : axis + 1] != (_ROWS,):
                return f"the output {value.name!r} has no batch axis"
            if not agree(np.split(whole, _ROWS, axis), parts):
                return f"a row of the output {value.name!r} depends on the other rows of its batch"
        return None

    def finish(self, fitted: Fitted) -> Fitted:
        if fitted.why_not_batching and BATCH in fitted.sizes:
            fitted = self._without_batch(fitted)
        if BATCH in fitted.sizes and not all(self._attempt(fitted, {BATCH: rows}) for rows in (1, _ROWS)):
            fitted = replace(fitted, by_habit=fitted.by_habit | {BATCH})
        min_frames = {clock: self._shortest(fitted, clock) for clock in fitted.clocks}
        lengths = [{clock: 2 * least + more} for clock, least in min_frames.items() for more in (10, 11, 64)]
        any_length = all(self._attempt(fitted, length) for length in lengths)
        return replace(
            fitted, outputs=measure_outputs(self.runner, fitted), min_frames=min_frames, any_length=any_length
        )

    def _without_batch(self, fitted: Fitted) -> Fitted:
        rows = fitted.sizes[BATCH]
        if rows == 1 and (wrapped := self._row_by_row(fitted)):
            return wrapped
        free = BATCH not in fitted.by_habit and self._attempt(fitted, {BATCH: rows + 1})
        return fitted.renamed({BATCH: f"{ANY}{len(fitted.sizes) + 100}" if free else rows})

    def _row_by_row(self, fitted: Fitted) -> Fitted | None:
        """A graph that was made for one row is run once for each."""
        if self.runner.judge is None and BATCH not in self.stated_fixed and self._attempt(fitted, {BATCH: 2}):
            return None
        group = self.flow.group(places_of(fitted.inputs, BATCH)[0])
        inputs = [Along(port, axis, True) for port in fitted.inputs if (axis := port.axis(BATCH)) is not None]
        outputs = []
        for name in (value.name for value in fitted.model.graph.output):
            shape, tracks = self.flow.shape(name), self.flow.of(name)
            ones = [axis for axis, size in enumerate(shape) if size == 1]
            axes = [axis for axis in ones if group in self.flow.groups(tracks[axis])] or ones[:1] * (ones[:1] == [0])
            outputs += [Along(Port(name, self.flow.trace[name].dtype, shape), axis, True) for axis in axes[:1]]
        if len(inputs) < len(fitted.inputs) or len(outputs) < len(fitted.model.graph.output):
            return None
        model = taking(scanned(fitted.model, inputs, outputs), fitted.inputs)
        wrapped = replace(fitted, model=model, by_habit=fitted.by_habit | {BATCH}, why_not_batching=None)
        works = self.runner.attempt(
            model, self.runner.draw(fitted.inputs, fitted.sizes | {BATCH: 2}), judge_may_fail=True
        )
        return replace(wrapped, row_by_row=True) if works else None

    def _shortest(self, fitted: Fitted, clock: str) -> int:
        if self._attempt(fitted, {clock: 1}):
            return 1
        too_short, enough = 1, fitted.sizes[clock]
        while enough - too_short > 1:
            middle = (too_short + enough) // 2
            too_short, enough = (too_short, middle) if self._attempt(fitted, {clock: middle}) else (middle, enough)
        if self._attempt(fitted, {clock: enough + 1}):
            return enough
        # Only multiples work, so the search may have stepped over one.
        return next((n for n in range(2, enough) if not enough % n and self._attempt(fitted, {clock: n})), enough)


def measure_outputs(runner: GraphRunner, fitted: Fitted) -> list[Port]:
    """An output's axis gets the name of the input axis whose size it has in every run."""
    trials = [fitted.sizes]
    for name, size in fitted.sizes.items():
        trials += [fitted.sizes | {name: size + 1}, fitted.sizes | {name: 2 * size}]
        trials += [fitted.sizes | {name: size - 1}] * (size > 2)
    runs = []
    for sizes in trials:
        try:
            runs.append((sizes, runner.run(fitted.model, runner.draw(fitted.inputs, sizes))))
        except Failed:
            if not runs:
                raise
    ports = []
    for index, value in enumerate(fitted.model.graph.output):
        arrays = [(sizes, outputs[index]) for sizes, outputs in runs]
        first = arrays[0][1]
        refuse_dtype(value.name, first.dtype.name, "--outputs")
        dims: list[int | str] = []
        for axis, size in enumerate(first.shape):
            seen = [(sizes, array.shape[axis]) for sizes, array in arrays if array.ndim == first.ndim]
            followed = [name for name in fitted.sizes if all(sizes[name] == length for sizes, length in seen)]
            if followed and not any(isinstance(dim, str) and dim[:4] == followed[0][:4] for dim in dims):
                dims.append(ANY if followed[0].startswith(ANY) else followed[0])
            else:
                dims.append(size if all(length == size for _, length in seen) else ANY)
        ports.append(Port(value.name, first.dtype, tuple(dims)))
    return ports
