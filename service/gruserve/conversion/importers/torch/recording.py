"""Records the operators of one call of a module, with every write in place turned into a new value."""

import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gruserve.conversion.importers.torch.calling import Flat, leaves
from gruserve.conversion.importers.torch.places import LINE_IN_FILE, Line, current_line, is_of_torch
from gruserve.errors import Refusal

_INTO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
_PASS_ON = {
    "alias", "detach", "clone", "contiguous", "lift", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg",
    "requires_grad", "pin_memory", "to", "_to_copy", "type_as", "view_of",
}  # fmt: skip
_PIECES = {"unbind", "chunk", "unsafe_chunk", "split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "squeeze", "unsqueeze"}
_TO_THE_END = 2**62


@dataclass(eq=False)
class Ref:
    """One value. tensor: as it was then. is_data: whether it depends on the values of the inputs."""

    number: int
    tensor: Any
    is_data: bool


@dataclass(frozen=True)
class Call:
    """The first operand is called `x`. A value from outside the call, such as a weight, has the operator "given"."""

    op: str
    args: dict[str, Any]
    results: list[Ref]
    line: Line
    is_random: bool = False


@dataclass
class Recording:
    inputs: list[Ref] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, Ref] = field(default_factory=dict)

    def elements(self) -> int:
        """Of the largest tensor that depends on the inputs."""
        refs = [*self.inputs, *(ref for call in self.calls for ref in call.results if ref.is_data)]
        return max(1, *(int(ref.tensor.numel()) for ref in refs))


@dataclass(eq=False)
class _Held:
    """What a tensor holds. A view is worked out anew from its `base` once the `writes` to their memory have changed."""

    tensor: Any
    ref: Ref
    base: "_Held | None" = None
    view: Call | None = None
    writes: int = 0

    @property
    def root(self) -> "_Held":
        return self.base.root if self.base else self


def record(flat: Flat, tensors: Sequence[Any], known: Container[str]) -> Recording:
    """known: the operators to keep. Others are taken apart, if PyTorch knows how."""
    # Only without autograd does a GRU arrive as one operator.
    with flat.from_the_start(), torch.inference_mode():
        copies = [tensor.clone() for tensor in tensors]
        recorder = _Recorder(copies, known)
        with _PythonSide(recorder), recorder:
            outputs = flat.call(copies)
        recorder.recording.outputs = {name: recorder.ref(tensor) for name, tensor in outputs.items()}
    return recorder.recording


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, inputs: list[Any], known: Container[str]) -> None:
        super().__init__()
        self.recording, self._known, self._count = Recording(), known, 0
        self._by_id: dict[int, tuple[Any, object, _Held]] = {}
        self._by_place: dict[object, _Held] = {}
        self._in_memory: dict[int, list[Ref]] = {}
        for tensor in inputs:
            self.recording.inputs.append(self._bind(tensor, _Held(tensor.detach(), self._new(tensor, True))).ref)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False

    def is_data(self, tensor: Any) -> bool:
        held = self._found(tensor)
        return bool(held and held.root.ref.is_data)

    def ref(self, tensor: Any) -> Ref:
        return self._current(self._held(tensor))

    def _keep_values_of(self, tensor: Any) -> None:
        """Its memory is about to be written to, or will be put back after the call."""
        for ref in self._in_memory.pop(_memory(tensor), ()):
            ref.tensor = ref.tensor.clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op._schema.is_mutable and "out" in kwargs:
            return self._taken_apart(lambda: kwargs["out"].copy_(op.overloadpacket(*args, **kwargs | {"out": None})))
        if name.endswith("_") and not name.endswith("__") and args and isinstance(args[0], torch.Tensor):
            return self._in_place(op, name[:-1], args, kwargs)
        is_known = name in self._known or name in _PASS_ON or name in _PIECES or name == "item"
        if not is_known and (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        named, result = self._named(op, args, kwargs), op(*args, **kwargs)
        if name == "as_strided":
            named["is_dense"] = args[0].is_contiguous() and not args[0].storage_offset()
        if name in ("item", "_local_scalar_dense") and named["x"].is_data:
            self._add("item", named, [args[0].reshape(())])
        elif name in _PIECES:
            self._pieces(args[0], named.get("dim", 0), result, name == "unbind")
        elif _passes_on(name, named, result):
            held = self._held(args[0])
            self._bind(result, held if _memory(result) == _memory(args[0]) else _Held(result.detach(), named["x"]))
        elif tensors := [tensor for _, tensor in leaves(result)]:
            if "empty" in name:
                result.zero_()
            call = self._add(name, named, tensors, torch.Tag.nondeterministic_seeded in op.tags)
            self._bind_results(call, tensors, args[0] if args else None)
        elif name in ("equal", "allclose", "is_nonzero") and any(ref.is_data for ref in _refs(named)):
            _require_only_a_check()
        return result

    def _taken_apart(self, compute: Any) -> Any:
        with self:
            return compute()

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket.__name__ in ("is_nonzero", "_local_scalar_dense"):
            return NotImplemented
        result = self._taken_apart(lambda: op.decompose(*args, **kwargs))
        is_computed = any("Tensor" in str(each.type) for each in op._schema.returns)
        if result is NotImplemented and is_computed and op in _decompositions():
            return self._taken_apart(lambda: _decompositions()[op](*args, **kwargs))
        return result

    def _in_place(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        target, held, named = args[0], self._held(args[0]), self._named(op, args, kwargs)
        pure = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
        if name in _PASS_ON or _passes_on(name, named, target):
            return op(*args, **kwargs)
        is_random, value = torch.Tag.nondeterministic_seeded in op.tags, None
        if name not in self._known and pure is not None and not is_random:
            value = self.ref(self._taken_apart(lambda: pure(*args, **kwargs).to(target.dtype)))
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
            call = self._add(name, named, [target])
            self._bind(target, _Held(target.detach(), call.results[0], held, call, held.root.writes))
            return target
        self._keep_values_of(target)
        op(*args, **kwargs)
        self._write(held, value or self._add(name, named, [target], is_random).results[0])
        self._keep_values_of(target)
        return target

    def _write(self, held: _Held, value: Ref) -> None:
        if held.base and held.view:
            base, view = self._current(held.base), held.view
            undone: tuple[str, dict[str, Any]] = f"a write through {view.op}", {"x": value}
            if view.op in ("select", "slice"):
                undone = f"{view.op}_scatter", view.args | {"x": base, "src": value}
            elif view.op in _RESHAPES:
                undone = "view", {"x": value, "size": list(base.tensor.shape)}
            elif view.op == "transpose":
                undone = view.op, view.args | {"x": value}
            elif view.op == "permute":
                order = [axis % base.tensor.ndim for axis in view.args["dims"]]
                undone = view.op, {"x": value, "dims": [order.index(axis) for axis in range(len(order))]}
            self._write(held.base, self._add(*undone, [held.base.tensor]).results[0])
        held.ref, held.writes = value, held.root.writes + (not held.base)

    def _current(self, held: _Held) -> Ref:
        if held.base and held.view and held.writes != held.root.writes:
            args = held.view.args | {"x": self._current(held.base)}
            held.ref, held.writes = self._add(held.view.op, args, [held.tensor]).results[0], held.root.writes
        return held.ref

    def _pieces(self, whole: Any, dim: int, pieces: Sequence[Any], drops_axis: bool) -> None:
        x, start = self.ref(whole), 0
        for piece in pieces:
            end = start + (1 if drops_axis else piece.shape[dim])
            place = {"index": start} if drops_axis else {"start": start, "end": end, "step": 1}
            call = self._add("select" if drops_axis else "slice", {"x": x, "dim": dim} | place, [piece])
            self._bind_results(call, [piece], whole)
            start = end

    def _named(self, op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        def refs(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(refs, value))
            return self.ref(value) if isinstance(value, torch.Tensor) else value

        named = {}
        for at, each in enumerate(op._schema.arguments):
            value = args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
            named["x" if each.name in ("self", "input", "a") and "x" not in named else each.name] = refs(value)
        return named

    def _add(self, op: str, args: dict[str, Any], tensors: list[Any], is_random: bool = False) -> Call:
        is_data = any(ref.is_data for ref in _refs(args)) and not (op.startswith("new_") or op.endswith("_like"))
        call = Call(op, args, [self._new(tensor, is_data) for tensor in tensors], current_line(), is_random)
        self.recording.calls.append(call)
        return call

    def _new(self, tensor: Any, is_data: bool) -> Ref:
        self._count += 1
        ref = Ref(self._count, tensor.detach(), is_data)
        self._in_memory.setdefault(_memory(ref.tensor), []).append(ref)
        return ref

    def _bind_results(self, call: Call, tensors: list[Any], first: Any) -> None:
        base = self._held(first) if isinstance(first, torch.Tensor) else None
        for tensor, ref in zip(tensors, call.results, strict=True):
            is_view = base and _memory(tensor) == _memory(first) != 0
            view = (base, call, base.root.writes) if base and is_view else (None, None, 0)
            self._bind(tensor, _Held(tensor.detach(), ref, *view))

    def _bind(self, tensor: Any, held: _Held) -> _Held:
        self._by_id[id(tensor)] = tensor, _place(tensor), held
        self._by_place.setdefault(_place(tensor), held)
        return held

    def _found(self, tensor: Any) -> _Held | None:
        """`.data` and Parameter give a tensor another object, with no operator."""
        _, place, held = self._by_id.get(id(tensor), (None, None, None))
        return held if place == _place(tensor) else self._by_place.get(_place(tensor))

    def _held(self, tensor: Any) -> _Held:
        if held := self._found(tensor):
            return held
        return self._bind(tensor, _Held(tensor.detach(), self._add("given", {}, [tensor]).results[0]))


class _PythonSide(TorchFunctionMode):  # type: ignore[misc]
    """Sees what never becomes an operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _INTO_PYTHON and self._recorder.is_data(args[0]):
            if LINE_IN_FILE.get() or not is_of_torch(sys._getframe(1)):
                _require_only_a_check()
        elif name in ("tensor", "as_tensor") and isinstance(args[0], list | tuple):
            if any(self._recorder.is_data(tensor) for _, tensor in leaves(args[0])):
                _require_only_a_check()
        elif name in ("__getitem__", "__setitem__"):
            args = (*_with_ends_cut(*args[:2]), *args[2:])
        return function(*args, **kwargs or {})


def _require_only_a_check() -> None:
    if not (line := current_line()).may_read_values:
        raise Refusal(
            f"{line.text} turns a tensor that depends on the input into a Python value, which an export would "
            "freeze; keep it a tensor (torch.where in place of if, no .item() or .tolist())"
        )


def _with_ends_cut(x: Any, index: Any) -> tuple[Any, Any]:
    """PyTorch skips `x[:, :100]` if x is shorter, and then nothing would show of it."""
    items, axis = list(index) if isinstance(index, tuple) else [index], 0
    spans = [
        0 if item is None or item is ... or isinstance(item, bool) else item.ndim if _is_mask(item) else 1
        for item in items
    ]
    for at, (item, span) in enumerate(zip(items, spans, strict=True)):
        if isinstance(item, slice) and item.stop is not None and item.start in (None, 0) and axis < x.ndim:
            x, items[at] = torch.ops.aten.slice.Tensor(x, axis, 0, int(item.stop)), slice(None, None, item.step)
        axis += x.ndim - sum(spans) if item is ... else span
    return x, tuple(items) if isinstance(index, tuple) else items[0]


def _is_mask(item: Any) -> bool:
    return "bool" in str(getattr(item, "dtype", ""))


def _passes_on(name: str, named: dict[str, Any], result: Any) -> bool:
    if name == "slice":
        return not named["start"] and named["step"] == 1 and (named["end"] is None or named["end"] > _TO_THE_END)
    if name.endswith("dropout") and isinstance(result, torch.Tensor):
        return not (named["train"] and named["p"])
    return name in _PASS_ON and result.dtype == named["x"].tensor.dtype


def _refs(args: dict[str, Any]) -> list[Ref]:
    flat = (item for value in args.values() for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, Ref)]


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _place(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


@cache
def _decompositions() -> Any:
    return torch.export.default_decompositions()
