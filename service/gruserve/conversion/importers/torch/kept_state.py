"""Finds the state that a module keeps between calls, and makes arguments and results of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from gruserve.bundle import Array, Signature
from gruserve.conversion.importers.onnx.graph_runner import agree
from gruserve.conversion.importers.torch.calling import Flat, leaves, refilled
from gruserve.conversion.importers.torch.snapshot import Attribute, Snapshot, outside_values
from gruserve.errors import Refusal

_CALLS = 4
# A module that counts its calls may act only on a late one.
_CALLS_IF_COUNTED = 260
_WAY_OUT = "keep it in a tensor of a fixed shape, or have forward take and return it, and name the pair with --state"


def forget_saved_state(flat: Flat) -> list[str]:
    """A buffer that a call changes is state, and starts from zeros. Returns warnings."""
    before = {name: buffer.clone() for name, buffer in flat.model.named_buffers()}
    with flat.from_the_start():
        flat.call([tensor.clone() for tensor in flat.inputs.values()])
        after = dict(flat.model.named_buffers())
        changed = [name for name, buffer in before.items() if not torch.equal(buffer, after.get(name, buffer))]
    for name in changed:
        flat.model.get_buffer(name).detach().zero_()
    flat.start = Snapshot(flat.model)
    return [f"the buffer {name!r} is state, so it starts from zeros and not from its saved value" for name in changed]


class KeptState:
    """What several calls in a row show. changed: the attributes that they leave otherwise than they found them."""

    def __init__(self, flat: Flat) -> None:
        self._flat, outside = flat, outside_values(flat.model)
        self.calls = _some_calls(flat, _CALLS)
        with flat.from_the_start():
            for arrays in self.calls:
                flat.call(list(map(torch.tensor, arrays)))
            self.changed = flat.start.changed()
            self._plain = [each for each in self.changed if not any(leaves(each.value))]
            counts = any(type(each.value) in (int, float) for each in self.changed)
        if counts:
            self.calls = _some_calls(flat, _CALLS_IF_COUNTED)
        self.answers = flat.in_a_row(self.calls)
        flat.run(self.calls[0])  # A state that forgets would be the same again after the same calls.
        if not _all_agree(flat.in_a_row(self.calls), self.answers):
            names = [repr(name) for name, text in outside_values(flat.model).items() if outside.get(name) != text]
            where = f"in {', '.join(names)}" if names else "outside its attributes, or draws random numbers"
            raise Refusal(
                f"{flat.subject.title} gives other answers each time, as it keeps state {where}; "
                "make that an attribute of the module"
            )
        self.exists = bool(self.changed) and not _all_agree(list(map(flat.run, self.calls)), self.answers)

    def warnings(self) -> list[str]:
        held = [each for each in self.changed if self.exists and any(x.any() for _, x in leaves(each.value))]
        return [
            f"{'.'.join(each.path)!r} is state, and starts from the value that it holds now, which is not zeros; "
            "if that is left over from training, reset it first"
            for each in held
        ]

    def is_that_of_a_stream(self, signature: Signature) -> bool:
        """Whether calls in a row give what one call on all their frames gives, as a session of this signature does."""
        if not signature.streams or any(tensor.pace for tensor in signature.outputs):
            return False
        axes = [tensor.time_axis for tensor in signature.inputs]
        calls = [
            [x if at is not None else first for x, first, at in zip(each, self.calls[0], axes, strict=True)]
            for each in self.calls
        ]
        try:
            whole = self._flat.run(_joined(calls, axes))
            return agree(_joined(self._flat.in_a_row(calls), [y.time_axis for y in signature.outputs]), whole)
        except Exception:
            return False

    def exposed(self) -> "WithState":
        try:
            module = WithState(self._flat, self.changed, self.calls)
            if _all_agree(module.carried(self.calls), self.answers):
                return module
        except Refusal:
            raise
        except Exception as error:
            raise self.refusal(f"with it as an argument, forward fails ({error})") from error
        raise self.refusal("calls in a row then give other answers", self._plain)

    def refusal(self, why: str, suspects: Sequence[Attribute] = ()) -> Refusal:
        names = ", ".join(repr(".".join(each.path)) for each in (suspects or self.changed)[:6])
        return Refusal(
            f"{self._flat.subject.title} keeps state between calls in {names}, which can't be carried, "
            f"as {why}; {_WAY_OUT}"
        )


@dataclass(frozen=True, eq=False)
class _Place:
    """form: what it holds after a call. starts: its tensors before the first call, by the names of the states."""

    attribute: Attribute
    form: Any
    starts: dict[str, Any]


class WithState(Flat):
    """A stream's state starts as zeros, so it holds each tensor's distance from where that starts.

    An attribute that is None at first starts from zeros. Flags, such as that of a first call, stay as a call left them.
    """

    def __init__(self, plain: Flat, changed: Sequence[Attribute], calls: list[list[Array]]) -> None:
        super().__init__(plain.subject, plain.example)
        self._count, self._flags, self._places = len(self.inputs), [], []
        stems = {each: "_".join(each.path).strip("_") for each in changed}
        first = {name: x.detach().clone() for each in changed for name, x in leaves(each.value, stems[each])}
        with self.from_the_start():
            for arrays in calls[:_CALLS]:
                plain.call(list(map(torch.tensor, arrays)))
            for each in changed:
                ends = dict(leaves(each.value, stems[each]))
                starts = {
                    f"{name}_state" if name in self.inputs else name: first[name].expand_as(end)
                    if name in first and first[name].any()
                    else torch.zeros_like(end)
                    for name, end in ends.items()
                }
                self._places += [_Place(each, refilled(each.value, iter(ends.values())), starts)] * bool(ends)
                self._flags += [(each, each.value)] * isinstance(each.value, bool)
        self._places = [place for place in self._places if self._matters(place, calls)]
        self.names = [name for place in self._places for name in place.starts]
        self.inputs |= dict(zip(self.names, self._filled(0), strict=True))

    def call(self, tensors: Sequence[Any]) -> dict[str, Any]:
        states = iter(tensors[self._count :])
        for attribute, value in self._flags:
            attribute.holder[attribute.path[-1]] = value
        for place in self._places:
            values = [_moved(next(states).clone(), start, 1) for start in place.starts.values()]
            place.attribute.holder[place.attribute.path[-1]] = refilled(place.form, iter(values))
        outputs = super().call(tensors[: self._count])
        for place in self._places:
            ends = [end for _, end in leaves(place.attribute.value)]
            if len(ends) != len(place.starts):
                raise ValueError("it grows from call to call")
            for (name, start), end in zip(place.starts.items(), ends, strict=True):
                outputs[f"{name}_out"] = _moved(end.clone(), start, -1)
        return outputs

    def carried(self, calls: list[list[Array]], states: list[Any] | None = None) -> list[list[Array]]:
        arrays, answers = [state.numpy() for state in states or self._filled(0)], []
        for given in calls:
            results = self.run([*given, *arrays])
            answers.append(results[: len(results) - len(arrays)])
            arrays = results[len(results) - len(arrays) :]
        return answers

    def _filled(self, value: float, only: _Place | None = None) -> list[Any]:
        return [
            torch.full(start.shape, value if only in (None, place) else 0, dtype=start.dtype)
            for place in self._places
            for start in place.starts.values()
        ]

    def _matters(self, place: _Place, calls: list[list[Array]]) -> bool:
        """A module may also keep what it never reads again."""
        one, other = (chain(*self.carried(calls[:_CALLS], self._filled(value, place))) for value in (0, 1))
        return not all(map(np.array_equal, one, other))


def _moved(tensor: Any, start: Any, sign: int) -> Any:
    if not start.any():
        return tensor
    return tensor ^ start if start.dtype == torch.bool else tensor + sign * start


def _some_calls(flat: Flat, count: int) -> list[list[Array]]:
    """Like the example, with other real numbers if the module takes those."""
    rng, example = np.random.default_rng(0), [tensor.numpy() for tensor in flat.inputs.values()]
    calls = [
        [np.asarray(rng.uniform(0.05, 1, x.shape), x.dtype) if x.dtype.kind == "f" else x for x in example]
        for _ in range(count)
    ]
    return calls if flat.accepts(list(map(torch.tensor, calls[0]))) else [example] * count


def _all_agree(got: list[list[Array]], wanted: list[list[Array]]) -> bool:
    return all(agree(one, other, 1e-6) for one, other in zip(got, wanted, strict=True))


def _joined(calls: list[list[Array]], axes: Sequence[int | None]) -> list[Array]:
    columns = zip(zip(*calls, strict=True), axes, strict=True)
    return [column[-1] if axis is None else np.concatenate(column, axis) for column, axis in columns]
