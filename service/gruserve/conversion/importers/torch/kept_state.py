"""Makes arguments and results of the state that a module keeps in its buffers and attributes."""

from dataclasses import dataclass
from typing import Any

import torch

from gruserve.conversion.importers.torch.tracing import Flat, copied_attributes, leaves, refilled


@dataclass(frozen=True, eq=False)
class _Place:
    """form: what it holds after a call. starts: its tensors before the first call, by the names of the states."""

    module: Any
    attribute: str
    form: Any
    starts: dict[str, Any]


class WithState(Flat):
    """A stream's state starts as zeros, so it holds each tensor's distance from where that starts.

    Buffers start from zeros, and so does an attribute that is None at first, if that is what None means to the module.
    """

    def __init__(self, plain: Flat) -> None:
        super().__init__(plain.model, plain.example)
        self._given = list(self.inputs.values())
        self._places = self._changed()
        self._places = [place for place in self._places if self._matters(place)]
        with torch.no_grad():
            pairs = zip(plain(*self._given), self(*self._given, *self._filled(0)), strict=False)
            if not all(torch.allclose(one, other, atol=1e-6) for one, other in pairs):
                self._places = []
        self.names = [name for place in self._places for name in place.starts]
        self.inputs |= dict(zip(self.names, self._filled(0), strict=True))

    def forget_saved_state(self) -> list[str]:
        return []

    def named_outputs(self, *tensors: Any) -> dict[str, Any]:
        states = iter(tensors[len(self._given) :])
        with self.restored():
            for place in self._places:
                values = [_moved(next(states).clone(), start, 1) for start in place.starts.values()]
                setattr(place.module, place.attribute, refilled(place.form, iter(values)))
            outputs = self.call(tensors[: len(self._given)])
            for place in self._places:
                held = leaves(getattr(place.module, place.attribute), "")
                for (name, start), (_, end) in zip(place.starts.items(), held, strict=True):
                    outputs[f"{name}_out"] = _moved(end.clone(), start, -1)
        return outputs

    def _filled(self, value: float, only: _Place | None = None) -> list[Any]:
        return [
            torch.full_like(start, value if only in (None, place) else 0)
            for place in self._places
            for start in place.starts.values()
        ]

    def _changed(self) -> list[_Place]:
        def held() -> dict[tuple[str, str], Any]:
            found: dict[tuple[str, str], Any] = {}
            for path, module in self.model.named_modules():
                buffers = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
                found |= {(path, name): value for name, value in (copied_attributes(module) | buffers).items()}
            return found

        with torch.no_grad(), self.restored():
            for module in self.model.modules():
                module._buffers.update({name: x.clone() for name, x in module.named_buffers(recurse=False)})
            before = held()
            self.call([torch.ones_like(tensor) for tensor in self._given])
            after = held()
        places = []
        for (path, attribute), form in after.items():
            module, stem = self.model.get_submodule(path), f"{path}.{attribute}".replace(".", "_").strip("_")
            ends, first = dict(leaves(form, stem)), dict(leaves(before.get((path, attribute)), stem))
            if all(name in first and torch.equal(first[name], end) for name, end in ends.items()):
                continue
            starts = {name: torch.zeros_like(end) for name, end in ends.items()}
            if attribute not in module._buffers:
                starts |= {name: start for name, start in first.items() if name in starts and start.any()}
            starts = {f"{name}_state" if name in self.inputs else name: start for name, start in starts.items()}
            places.append(_Place(module, attribute, form, starts))
        return places

    def _matters(self, place: _Place) -> bool:
        """A module may also keep what it never reads again, or count its calls."""

        def second_call(value: float) -> list[Any]:
            given, states = [torch.ones_like(tensor) for tensor in self._given], self._filled(value, place)
            first = self(*given, *states)
            count = len(first) - len(states)
            return [*first[:count], *self(*given, *first[count:])[:count]]

        with torch.no_grad():
            return not all(map(torch.equal, second_call(0), second_call(1)))


def _moved(tensor: Any, start: Any, sign: int) -> Any:
    return tensor + sign * start if start.any() else tensor
