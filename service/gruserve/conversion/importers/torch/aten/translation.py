"""Makes one ONNX graph of a module's recordings at several sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, helper

from gruserve.conversion.importers.torch.aten import indexing, layers, moving, pointwise, recurrent, reductions  # noqa: F401
from gruserve.conversion.importers.torch.aten.spectra import COMPLEX_RULES, involves_complex, translate_complex
from gruserve.conversion.importers.torch.aten.values import (
    RANDOM,
    RULES,
    FixedSize,
    Untranslatable,
    Value,
    Varying,
    Writer,
    number,
)
from gruserve.conversion.importers.torch.recording import Call, Recording, Ref
from gruserve.conversion.onnx import edit
from gruserve.errors import Refusal

OPSET = 18
KNOWN = RULES.keys() | COMPLEX_RULES.keys()
_KEEP_LENGTHS = ("to", "_to_copy", "sort", "index", "index_select", "view", "reshape")


@dataclass(frozen=True)
class Translated:
    """lengths: the inputs that give each row's number of frames, each with the input and axis of those frames.

    row_axes: the axis of each input and output that is as long as the lengths.
    """

    model: ModelProto
    packs: bool
    lengths: dict[str, tuple[str, int]]
    row_axes: dict[str, int]


def first_difference(one: Recording, other: Recording) -> Call | None:
    """The first call that differs by more than its numbers, as when a loop runs for longer."""

    def form(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(form, value))
        if isinstance(value, Ref):
            return value.number, value.tensor.ndim, value.tensor.dtype
        return None if type(value) in (int, float) else str(value)

    for first, second in zip(one.calls, other.calls, strict=False):
        if len({repr((each.op, form([*each.args.values(), *each.results]))) for each in (first, second)}) > 1:
            return first
    is_same = len(one.calls) == len(other.calls) and form(list(one.outputs.values())) == form(
        list(other.outputs.values())
    )
    return None if is_same else max(one.calls, other.calls, key=len)[min(len(one.calls), len(other.calls)) - 1]


def translate(
    recordings: Sequence[Recording], names: Sequence[str], owners: Mapping[int, str], simplifies_packing: bool
) -> Translated:
    """owners: the layer of each weight, by its address. Raises FixedSize."""
    return _Translation(recordings, names, owners, simplifies_packing).finished()


class _Translation:
    def __init__(
        self, recordings: Sequence[Recording], names: Sequence[str], owners: Mapping[int, str], simplifies_packing: bool
    ) -> None:
        self._recordings, self._names, self._owners = recordings, names, owners
        self._b = Writer(OPSET, {*names, *recordings[0].outputs}, simplifies_packing)
        # What can't be translated matters only if an output needs it.
        self._values: dict[Ref, Value | Exception] = {}
        self._lengths: dict[str, tuple[str, int]] = {}
        self._layer_calls = Counter(call.args["params"][0] for call in recordings[0].calls if "params" in call.args)

    def finished(self) -> Translated:
        b, base = self._b, self._recordings[0]
        inputs = [
            replace(self._unnamed(refs), name=name)
            for name, *refs in zip(self._names, *(each.inputs for each in self._recordings), strict=True)
        ]
        for ref, value in zip(base.inputs, inputs, strict=True):
            b.graph.input.append(edit.declare(value.name, value.dtype, ref.tensor.shape))
            self._keep(ref, value)
        self._mark_lengths(inputs)
        for calls in zip(*(recording.calls for recording in self._recordings), strict=True):
            self._add(calls)
        for name, ref in base.outputs.items():
            value = self._value(ref)
            if value.dtype.kind == "c":
                raise Refusal(f"the output {name!r} is complex; return torch.view_as_real of it")
            b.node("Identity", [b.of(value)], [name])
            b.graph.output.append(edit.declare(name, value.dtype, [None] * value.rank))
        edit.tidy(b.graph)
        model = helper.make_model(b.graph, ir_version=8, opset_imports=[helper.make_opsetid("", OPSET)])
        shapes = {x.name: x.shape for x in inputs} | {name: self._value(y).shape for name, y in base.outputs.items()}
        rows = [shapes[name][0] for name in self._lengths][:1]
        row_axes = {name: shape.index(size) for name, shape in shapes.items() for size in rows if size in shape}
        packs = any(call.op == "_pack_padded_sequence" for call in base.calls)
        return Translated(model, packs, self._lengths, row_axes)

    def _mark_lengths(self, inputs: list[Value]) -> None:
        """A length past the frames so far counts as all of them, so that a stream needs none."""
        b, base = self._b, self._recordings[0]
        makers = {ref: call for call in base.calls for ref in call.results}
        for calls in zip(*(recording.calls for recording in self._recordings), strict=True):
            if calls[0].op != "_pack_padded_sequence" or not b.simplifies_packing:
                continue
            source, axis = calls[0].args["lengths"], int(calls[0].args["batch_first"])
            while source in makers and makers[source].op in _KEEP_LENGTHS:
                source = makers[source].args["x"]
            frames = number([call.args["x"].tensor.shape[axis] for call in calls])
            counted = [
                (x.name, x.shape.index(frames)) for x in inputs if isinstance(frames, Varying) and frames in x.shape
            ]
            if (
                source in base.inputs
                and counted
                and (given := inputs[base.inputs.index(source)]).rank == 1
                and given.name not in self._lengths
            ):
                self._lengths[given.name] = counted[0]
                clipped = b.op("Min", given.name, b.of(frames, given.dtype))
                self._values[source] = replace(given, name=clipped, notes={"counts_frames": True})

    def _unnamed(self, refs: Sequence[Ref]) -> Value:
        return Value(refs[0].tensor, tuple(map(number, zip(*(ref.tensor.shape for ref in refs), strict=True))))

    def _keep(self, ref: Ref, value: Value) -> None:
        self._values[ref], name = value, value.parts[0].name if value.parts else value.name
        for axis, size in enumerate(value.shape):
            if isinstance(size, Varying) and name:
                self._b.sizes.setdefault(size, partial(self._b.size, name, axis))

    def _value(self, ref: Ref) -> Value:
        if isinstance(found := self._values[ref], Exception):
            raise found
        return found

    def _argument(self, each: Sequence[Any]) -> Any:
        if isinstance(each[0], list):
            return list(map(self._argument, zip(*each, strict=True)))
        return (
            self._value(each[0])
            if isinstance(each[0], Ref)
            else number(each)
            if type(each[0]) in (int, float)
            else each[0]
        )

    def _add(self, calls: Sequence[Call]) -> None:
        b, call, count = self._b, calls[0], len(self._b.graph.node)
        b.results = results = [self._unnamed(refs) for refs in zip(*(each.results for each in calls), strict=True)]
        b.result = results[0]
        failure: Exception = Refusal(
            f"{call.line.text} uses a further result of {call.op}, which can't be converted; do without it"
        )
        found: list[Any] = []
        try:
            args = {name: self._argument([each.args[name] for each in calls]) for name in call.args}
            made = self._translated(calls, args)
            found = made if isinstance(made, list) else [made]
            self._name_nodes(count, call, args)
        except Untranslatable as reason:
            failure = Refusal(
                f"{call.line.text} {reason}{'' if '; ' in str(reason) else '; write that step with other operations'}"
            )
        except (Refusal, FixedSize) as error:
            failure = error
        self._values |= dict.fromkeys(call.results, failure)
        for ref, result, each in zip(call.results, results, found, strict=False):
            known = (
                {"name": each}
                if isinstance(each, str)
                else {"name": each.name, "parts": each.parts, "notes": each.notes}
            )
            self._keep(ref, replace(result, **known))

    def _translated(self, calls: Sequence[Call], args: dict[str, Any]) -> Any:
        b, call = self._b, calls[0]
        if call.op == "given":
            b.result.notes["calls"] = self._layer_calls[call.results[0]]
            return self._given([each.results[0].tensor for each in calls])
        if call.op == "item":
            if isinstance(value := number([each.results[0].tensor.item() for each in calls]), Varying):
                dtype = np.asarray(value.values).dtype
                b.sizes.setdefault(value, lambda: b.op("Reshape", b.of(args["x"], dtype), b.ints(1)))
            return []
        flat = [item for value in args.values() for item in (value if isinstance(value, list) else [value])]
        is_steady = not any(isinstance(x, Varying) or (isinstance(x, Value) and not x.is_constant) for x in flat)
        if is_steady and not call.is_random:
            return b.results
        if call.is_random and call.op not in KNOWN:
            raise Untranslatable(RANDOM)
        if involves_complex(b, args):
            return translate_complex(b, call.op, args)
        if call.op in RULES:
            try:
                return RULES[call.op](b, **args)
            except (TypeError, ValueError) as error:
                raise Untranslatable(f"uses {call.op} in a form that can't be converted") from error
        if not call.results[0].is_data:
            raise FixedSize([tuple(each.results[0].tensor.shape) for each in calls])
        raise Untranslatable(f"uses {call.op}, which can't be converted")

    def _given(self, tensors: list[Any]) -> Any:
        """A tensor that Python or NumPy made may follow the sizes too."""
        b, first = self._b, tensors[0]
        if all(
            (each.data_ptr() == first.data_ptr() and each.shape == first.shape) or torch.equal(each, first)
            for each in tensors
        ):
            return b.results
        if all(each.numel() and (each == each.flatten()[0]).all() for each in tensors) and not first.is_complex():
            return b.filled(number([each.flatten()[0].item() for each in tensors]), b.result.shape)
        if all(each.ndim == 1 and each.tolist() == list(range(len(each))) for each in tensors):
            return RULES["arange"](b, b.result.shape[0])
        raise FixedSize([each.numpy().tobytes() for each in tensors])

    def _name_nodes(self, start: int, call: Call, args: dict[str, Any]) -> None:
        """Reasons and `inspect` name nodes: a layer's after the layer, and any other after the user's line."""
        flat = [item for value in args.values() for item in (value if isinstance(value, list) else [value])]
        addresses = [x.tensor.data_ptr() for x in flat if isinstance(x, Value) and x.is_constant]
        owner = next((self._owners[address] for address in addresses if address in self._owners), "")
        for node in self._b.graph.node[start:]:
            is_layer = owner and (node.op_type in edit.FUSED or call.op not in ("gru", "lstm", "rnn_tanh", "rnn_relu"))
            stem = owner if is_layer else f"{call.op} at {call.line.text}"
            node.name = self._b.name(stem if stem not in self._b.taken else f"{stem} #{len(self._b.taken)}")
