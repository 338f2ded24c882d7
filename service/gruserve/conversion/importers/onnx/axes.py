"""Finds sizes at which a graph runs, and from one run, which input axes are its rows and its frames."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from gruserve.conversion.importers.onnx.flow import Flow, Place
from gruserve.conversion.importers.onnx.graph_runner import GraphRunner
from gruserve.conversion.importers.onnx.ports import (
    ANY,
    BATCH,
    MAX_PROBE_ELEMENTS,
    TIME,
    Port,
    Sizes,
    Values,
    draw,
    with_sizes,
)
from gruserve.conversion.importers.onnx.sandbox import Failed
from gruserve.errors import Refusal

_USUAL_SIZES = (7, 1, 64)
_MOST_SIZES = 10
_LONGEST = 4096
_SEVERAL = 3
# Rows and lengths that the usual windows and hops of audio divide.
_RAW_SAMPLES = ((2, 1920), (1, 1920), (2, 19200), (1, 19200))


def first_run(runner: GraphRunner, model: ModelProto, ports: Sequence[Port]) -> Flow:
    """An axis that is declared free may still work only at the size of the exporter's example.

    The run is long enough for each recurrent node to get several frames, if the graph takes such a length.
    """
    failures: list[Failed] = []
    tried: set[tuple[Port, ...]] = set()

    def runs(sizes: Iterable[tuple[int, int]]) -> Iterator[tuple[Flow, int, int]]:
        for leading, others in sizes:
            shapes = {port.name: (leading, *[others] * len(port.dims))[: len(port.dims)] for port in ports}
            sized = tuple(with_sizes(ports, shapes))
            is_too_large = tried and any(math.prod(port.shape({})) > MAX_PROBE_ELEMENTS for port in sized)
            if sized not in tried and not is_too_large:
                tried.add(sized)
                feeds = draw(sized, {}, Values.ONES)
                try:
                    runner.run(model, feeds)
                    yield runner.follow(model, feeds), leading, others
                except Failed as error:
                    failures.append(error)

    found = runs(_sizes_to_try(model))
    if not (first := next(found, None)):
        raise Refusal(
            f"onnxruntime can't run it ({failures[0]}); export it again, or cut it with --inputs and --outputs"
        )
    flow, leading, others = next((each for each in chain([first], found) if _fewest_frames(each[0])), first)
    if _fewest_frames(flow) >= _SEVERAL:
        return flow
    larger = runs([(leading, 7 * others), (7 * leading, others), (7 * leading, 7 * others)])
    return next((each for each, _, _ in larger if _fewest_frames(each) > _fewest_frames(flow)), flow)


def _fewest_frames(flow: Flow) -> int:
    return min((flow.shape(recurrence.sequences[0])[0] for _, recurrence in flow.recurrences), default=_SEVERAL)


def _sizes_to_try(model: ModelProto) -> Iterator[tuple[int, int]]:
    found = [dim.dim_value for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1 and 1 < tensor.dims[0] < 6:
            found += numpy_helper.to_array(tensor).tolist()
        elif len(tensor.dims) == 3:
            found.append(tensor.dims[1])
    sizes = list(dict.fromkeys([*_USUAL_SIZES, *(size for size in found if 0 < size <= _LONGEST)]))[:_MOST_SIZES]
    yield from ((size, size) for size in sizes)
    yield from product(sizes, sizes)
    yield from _RAW_SAMPLES


def name_axes(flow: Flow, declared: Sequence[Port]) -> tuple[list[Port], Sizes]:
    """The ports with a name on every axis that might be free, and the sizes that those had in the run."""
    places = {Place(port.name, axis): dim for port in declared for axis, dim in enumerate(port.dims)}
    by_name: dict[str, Place] = {}
    for place, dim in places.items():
        if isinstance(dim, str) and dim.isidentifier() and by_name.setdefault(dim, place).tensor != place.tensor:
            flow.merge(by_name[dim], place)

    def inputs_of(group: Place) -> list[str]:
        return [place.tensor for place in places if flow.group(place) == group]

    def size(place: Place) -> int:
        return flow.shape(place.tensor)[place.axis]

    names: dict[Place, str] = {}

    def claim(group: Place, name: str) -> None:
        """An input has at most one batch axis and one time axis."""
        rivals = [other for other, given in names.items() if given[:4] == name[:4]]
        holders = [tensor for each in (group, *rivals) for tensor in inputs_of(each)]
        same_size = all(size(other) == size(group) for other in rivals if names[other] == name)
        if group not in names and same_size and len(holders) == len(set(holders)):
            names[group] = name

    free = {flow.group(place) for place, dim in places.items() if isinstance(dim, str)}
    # The last recurrence is the outermost, where one runs over the results of another.
    sequences = [flow.of(recurrence.sequences[0]) for _, recurrence in reversed(flow.recurrences)]
    timed = [groups[0] for tracks in sequences if (groups := flow.groups(tracks[0]))]
    for group in sorted(timed, key=lambda group: group not in free):
        claim(group, f"{TIME}{len(names)}")
    rows = [groups[0] for tracks in sequences if (groups := flow.groups(*tracks[1:2]))]
    leading = [flow.group(Place(port.name, 0)) for port in declared if port.dims]
    for group in rows + leading:
        claim(group, BATCH)
    for group in sorted(free):
        names.setdefault(group, f"{ANY}{len(names)}")

    ports = []
    for port in declared:
        sizes = enumerate(flow.shape(port.name))
        ports.append(replace(port, dims=tuple(names.get(flow.group(Place(port.name, at)), n) for at, n in sizes)))
    return ports, {name: size(group) for group, name in names.items()}


def choose_values(runner: GraphRunner, model: ModelProto, ports: Sequence[Port], sizes: Sizes) -> Values:
    """The most telling kind of input that the graph has finite answers for."""
    for values in Values:
        with suppress(Failed):
            trials = [draw(ports, sizes, values, seed) for seed in range(3)]
            finite = all(np.isfinite(output).all() for feeds in trials for output in runner.run(model, feeds))
            if finite and (values is Values.ONES or all(map(runner.judge_accepts, trials))):
                return values
    raise Refusal("it gives NaN or infinity for every input that was tried; check the weights, and export it again")


def places_of(ports: Sequence[Port], kind: str) -> list[Place]:
    return [
        Place(port.name, axis)
        for port in ports
        for axis, dim in enumerate(port.dims)
        if isinstance(dim, str) and dim.startswith(kind)
    ]
