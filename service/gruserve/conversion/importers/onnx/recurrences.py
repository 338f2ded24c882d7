"""Recognises the nodes that walk along a sequence: fused ones, Scan, and the Loop that exporters make of a cell."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from onnx import GraphProto, NodeProto

from gruserve.conversion.importers.onnx.runtime import Trace
from gruserve.conversion.onnx.edit import FUSED, attributes, reads, slot, subgraphs

_SAME_NUMBER = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape")
_REPLACES = "gruserve wrote this in place of "


@dataclass(frozen=True)
class Recurrence:
    """sequences: the tensors that it reads frame by frame, with time on axis 0 and rows on axis 1.

    carried: the input and output slot of each state. stacked: the output slots that have a frame for each input frame.
    whole: tensors that every iteration may read in full.
    """

    sequences: tuple[str, ...]
    carried: tuple[tuple[int, int], ...]
    stacked: tuple[int, ...]
    backward: bool = False
    whole: tuple[str, ...] = ()
    fused: bool = False
    reads_every_frame: bool = True

    @property
    def state_batch_axis(self) -> int:
        return int(self.fused)


@dataclass(frozen=True)
class Replaced:
    """The Loop or Scan of the source that a node stands for. Stored sessions know its states by that loop's names.

    numbers: for each state of the node, its place among those of the loop. Several nodes may share one loop.
    """

    op_type: str
    name: str
    numbers: list[int]

    def note_on(self, node: NodeProto) -> None:
        node.doc_string = _REPLACES + json.dumps(asdict(self))

    @staticmethod
    def noted_on(node: NodeProto) -> "Replaced | None":
        is_noted = node.doc_string.startswith(_REPLACES)
        return Replaced(**json.loads(node.doc_string.removeprefix(_REPLACES))) if is_noted else None


def name_states(walkers: Sequence[tuple[NodeProto, Recurrence]]) -> dict[str, dict[str, int]]:
    """For each node that walks along time: the names of its states, in their order, and their places in `carried`."""
    indices: dict[str, int] = {}
    named = {}
    for node, recurrence in walkers:
        loop = Replaced.noted_on(node)
        stem = (loop or node).op_type.lower() + str(indices.setdefault((loop or node).name, len(indices)))
        places = range(len(recurrence.carried))
        if loop:
            named[node.name] = {f"{stem}_{number}": loop.numbers.index(number) for number in sorted(loop.numbers)}
        else:
            named[node.name] = {f"{stem}_{'hc'[at] if recurrence.fused else at}": at for at in places}
    return named


def recurrence_of(node: NodeProto, trace: Trace) -> Recurrence | None:
    if node.op_type in FUSED:
        carried = ((5, 1), (6, 2)) if node.op_type == "LSTM" else ((5, 1),)
        backward = attributes(node).get("direction", "forward") != "forward"
        return Recurrence((node.input[0],), carried, (0,), backward, tuple(filter(None, node.input[1:])), fused=True)
    if node.op_type == "Scan":
        return _scan(node, trace)
    return _loop(node, trace) if node.op_type == "Loop" else None


def _is_counter(name: str, trace: Trace) -> bool:
    return name in trace and not trace[name].shape and trace[name].dtype.kind == "i"


def _scan(node: NodeProto, trace: Trace) -> Recurrence | None:
    settings = attributes(node)
    if any(settings.get("scan_input_axes", []) + settings.get("scan_output_axes", [])):
        return None
    states = len(node.input) - settings["num_scan_inputs"]
    sequences = tuple(node.input[states:])
    return Recurrence(
        sequences,
        carried=tuple((index, index) for index in range(states) if not _is_counter(node.input[index], trace)),
        stacked=tuple(range(states, len(node.output))),
        backward=any(settings.get("scan_input_directions", []) + settings.get("scan_output_directions", [])),
        whole=tuple(name for name in reads(node) if name not in sequences),
    )


def _loop(node: NodeProto, trace: Trace) -> Recurrence | None:
    body = subgraphs(node)[0]
    makers = {name: child for child in body.node for name in child.output}

    def origin(name: str, through: tuple[str, ...] = ("Identity",)) -> str:
        while name in makers and makers[name].op_type in through:
            name = makers[name].input[0]
        return name

    outside, counters, carried = {}, {body.input[0].name: slot(node.input, 0)}, []
    for index in range(2, len(node.input)):
        given = body.input[index].name
        if origin(body.output[index - 1].name) == given:
            outside[given] = node.input[index]
        elif _is_counter(node.input[index], trace):
            counters[given] = slot(node.output, index - 2)
        else:
            carried.append((index, index - 2))
    outside |= {name: name for name in reads(node) if name not in {value.name for value in body.input}}

    sequences, counted = [], []
    whole: list[str] = []
    for child in _children_that_read_values(body):
        sources = [outside.get(origin(name), "") for name in reads(child)]
        counter = origin(slot(child.input, 1), _SAME_NUMBER)
        if child.op_type == "Gather" and not attributes(child).get("axis") and counter in counters and sources[0]:
            sequences.append(sources[0])
            counted.append(trace.get(counters[counter]))
        else:
            whole += filter(None, sources)
    if not sequences or not all(name in trace for name in sequences):
        return None
    frames = trace[sequences[0]].shape[0]
    return Recurrence(
        tuple(dict.fromkeys(sequences)),
        tuple(carried),
        stacked=tuple(range(len(node.input) - 2, len(node.output))),
        whole=(*whole, *(node.input[index] for index, _ in carried)),
        reads_every_frame=all(count and count.fill == frames for count in counted),
    )


def _children_that_read_values(body: GraphProto) -> list[NodeProto]:
    return [child for child in body.node if child.op_type not in ("Identity", "Shape", "Size")]
