"""Calls a module on a flat list of tensors, always from the same start."""

import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from gruserve.bundle import Array
from gruserve.checkpoints.pickles import Unreadable
from gruserve.conversion.importers.torch.places import first_line
from gruserve.conversion.importers.torch.snapshot import Snapshot
from gruserve.errors import Refusal

# An input's number, and one of its axes.
InputAxis = tuple[int, int]


@dataclass(frozen=True)
class Subject:
    """A module with its weights in it, however it was saved.

    title: what messages call it. example: one argument of `forward`, or a tuple of them; None if unknown.
    any_size: it is code that was written for any size, and not a recording of one call.
    declared_free: the axes that the file calls free, each with a name.
    """

    model: Any
    title: str
    example: Any = None
    any_size: bool = True
    declared_free: Mapping[InputAxis, str] = field(default_factory=dict)
    limits: Callable[[], AbstractContextManager[None]] = nullcontext
    warnings: list[str] = field(default_factory=list)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from leaves(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name or 'output'}_{index}")


def refilled(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: refilled(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        items = [refilled(item, tensors) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_asdict") else type(value)(items)
    return value


def parameters_of(model: Any) -> list[inspect.Parameter]:
    """Those of `forward` that can be given by position."""
    if hasattr(model, "forward_parameters"):
        return list(model.forward_parameters)
    parameters = inspect.signature(model.forward).parameters.values()
    return [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


class Flat:
    """inputs: the example's tensors, by name. failures: why it has not accepted others."""

    def __init__(self, subject: Subject, example: Any) -> None:
        self.subject, self.model = subject, subject.model
        self.example = tuple(example) if isinstance(example, tuple | list) else (example,)
        names = [each.name for each in parameters_of(self.model)]
        names += [f"input_{index}" for index in range(len(names), len(self.example))]
        named = (leaf for name, value in zip(names, self.example, strict=False) for leaf in leaves(value, name))
        self.inputs = {name: tensor.detach().cpu() for name, tensor in named}
        self.start = Snapshot(self.model)
        self.failures = Counter[str]()

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """Random numbers repeat too, so that they are not taken for state."""
        try:
            with torch.no_grad(), torch.random.fork_rng([]), self.subject.limits():
                torch.default_generator.manual_seed(0)
                yield
        finally:
            self.start.restore()

    def call(self, tensors: Sequence[Any]) -> dict[str, Any]:
        results = leaves(self.model(*refilled(self.example, iter(tensors))))
        return {f"{name}_out" if name in self.inputs else name or "output": value for name, value in results}

    def in_a_row(self, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
        with self.from_the_start():
            return [[_copied(y) for y in self.call([torch.tensor(x) for x in arrays]).values()] for arrays in calls]

    def run(self, arrays: list[Array]) -> list[Array]:
        return self.in_a_row([arrays])[0]

    def accepts(self, tensors: Sequence[Any]) -> bool:
        try:
            with self.from_the_start():
                return all(y.numel() for y in self.call([x.clone() for x in tensors]).values())
        except (Refusal, Unreadable):
            raise
        except Exception as error:
            self.failures[first_line(error)] += 1
            return False


def _copied(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().numpy().copy()
