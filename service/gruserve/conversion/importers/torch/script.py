"""Runs a TorchScript archive. Its code is a small subset of Python, which is screened and then interpreted here."""

import ast
import inspect
import math
import operator as arithmetic
import re
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from gruserve.checkpoints.pickles import PickledObject, Unreadable
from gruserve.conversion.importers.torch.files import Archive, StoredTensor
from gruserve.conversion.importers.torch.loading import to_torch
from gruserve.conversion.importers.torch.operators import barred, operator
from gruserve.conversion.importers.torch.places import LINE_IN_FILE, Line, code_from_file
from gruserve.conversion.importers.torch.weights import check_size

MAX_CODE_BYTES = 4 * 2**20
# A module in a list is the attribute `0`, and a name may be a keyword of Python.
_ODD_ATTRIBUTE = re.compile(r"^  (\d\w*|None|from|in|is|as|lambda|global) : ", re.MULTILINE)


def _raise(message: str, *kind: str) -> None:
    raise ValueError(message)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _slice(items: Any, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return items[start:end:step]


# What an operator means when it is given no tensor first, or none at all.
_OF_CONTAINERS: dict[str, Callable[..., Any]] = {
    "append": lambda items, item: items.append(item) or items,
    "extend": list.extend, "insert": list.insert, "reverse": list.reverse, "add_": arithmetic.iadd,
    "pop": lambda items, *args: items.pop(*args), "clear": lambda items: items.clear(), "copy": lambda x: x.copy(),
    "_set_item": arithmetic.setitem, "__getitem__": arithmetic.getitem, "__contains__": arithmetic.contains,
    "keys": list, "values": lambda entries: list(entries.values()), "items": lambda entries: list(entries.items()),
    "get": dict.get, "update": dict.update, "list": list, "dict": dict, "len": len, "slice": _slice,
    "add": arithmetic.add, "mul": arithmetic.mul, "eq": arithmetic.eq, "ne": arithmetic.ne,
}  # fmt: skip
_ONLY_OF_CONTAINERS = _OF_CONTAINERS.keys() - {"add", "add_", "mul", "eq", "ne", "slice", "len"}
_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    name: getattr(arithmetic, name)
    for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
} | {"div": arithmetic.truediv, "remainder": arithmetic.mod, "pow": math.pow}
_ALWAYS: dict[str, Callable[..., Any]] = {
    "torch.__is__": arithmetic.is_, "torch.__isnot__": arithmetic.is_not, "torch.__not__": arithmetic.not_,
    "torch.format": lambda text, *values: text, "torch.warn": _nothing, "print": _nothing, "torch.dict": dict,
    "torch.device": lambda *name: torch.device("cpu"), "torch.cuda": lambda x, *device: x,
    "ops.prim.RaiseException": _raise, "ops.prim.NumToTensor": torch.tensor, "ops.prim.data": lambda x: x.detach(),
    "ops.prim.shape": lambda x: list(x.shape),
    "ops.prim.TupleIndex": arithmetic.getitem, "ops.prim.min": min, "ops.prim.max": max, "ops.prim.abs": abs,
    "ops.prim.unchecked_unwrap_optional": lambda x: x, "torch._unwrap_optional": lambda x: x,
    "int": int, "float": float, "bool": bool, "str": lambda value: "", "range": range,
} | {
    f"ops.prim.{name}": getattr(torch.ops.prim, name)
    for name in ("dtype", "device", "layout", "type", "is_cuda", "is_nested", "requires_grad")
}  # fmt: skip
_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Return, ast.If, ast.For, ast.While, ast.Pass, ast.Expr)
_TYPES = {"Tensor": torch.Tensor, "int": int, "float": float, "list": list, "tuple": tuple, "dict": dict}
_CONSTANTS = {"inf": math.inf, "nan": math.nan}


@dataclass
class _Class:
    methods: dict[str, "_Function"] = field(default_factory=dict)
    values: dict[str, ast.expr] = field(default_factory=dict)
    fields: list[str] | None = None


@dataclass
class _Function:
    path: str
    tree: ast.FunctionDef


class Scripted(torch.nn.Module):  # type: ignore[misc]
    """An object of a class in the archive. Its code reaches only the attributes that it was saved with."""

    def __init__(self, code: "Code", path: str) -> None:
        super().__init__()
        self._attributes: dict[str, Any] = {}
        self._kind: Callable[[], tuple[Code, _Class]] = lambda: (code, code.definition(path))

    @property
    def forward_parameters(self) -> list[inspect.Parameter]:
        arguments = self.attribute("forward").args[0].tree.args
        required = len(arguments.args) - len(arguments.defaults)
        return [
            inspect.Parameter(
                each.arg, inspect.Parameter.POSITIONAL_ONLY, default=inspect.Parameter.empty if at < required else None
            )
            for at, each in enumerate(arguments.args)
        ][1:]

    def forward(self, *args: Any) -> Any:
        return self.attribute("forward")(*args)

    def holder(self, name: str) -> dict[str, Any]:
        return next(
            (each for each in (self._parameters, self._buffers, self._modules) if name in each), self._attributes
        )

    def attribute(self, name: str) -> Any:
        if name in (holder := self.holder(name)):
            return False if name == "training" else holder[name]
        code, kind = self._kind()
        if name in kind.methods:
            return partial(code.call, kind.methods[name], self)
        if name not in kind.values:
            raise Unreadable(f"holds no {name[:100]!r} to call; save a module that has one")
        return code.value(kind.values[name], {})


class Code:
    def __init__(self, archive: Archive) -> None:
        files = [name for name in archive.members if name.startswith("code/") and name.endswith(".py")]
        if sum(archive.members[name].file_size for name in files) > MAX_CODE_BYTES:
            raise Unreadable(
                f"holds more code than the limit of {MAX_CODE_BYTES} bytes; script its loops, not trace them"
            )
        self._defined: dict[str, _Class | _Function] = {}
        self._operators: dict[str, Callable[..., Any]] = dict(_ALWAYS)
        self._built: dict[int, Any] = {}
        self._tensors: set[StoredTensor] = set()
        self._has_branches = False
        for name in files:
            try:
                tree = ast.parse(_ODD_ATTRIBUTE.sub("  odd : ", archive.text(name)))
            except (SyntaxError, MemoryError) as error:
                raise Unreadable(f"is damaged: {name!r} is not TorchScript ({error})") from error
            self._define(name.removeprefix("code/").removesuffix(".py").replace("/", "."), tree.body)
        self._constants = self.build(archive.unpickle("constants"))

    def definition(self, path: str) -> Any:
        if path not in self._defined:
            raise barred(path)
        return self._defined[path]

    def build(self, value: Any) -> Any:
        if not isinstance(value, PickledObject | list | tuple | dict):
            return value
        if id(value) not in self._built:
            self._built[id(value)] = value, self._build(value)
        return self._built[id(value)][1]

    def _build(self, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            self._tensors.add(value)
            if 0 in value.strides:
                check_size(self._tensors)
            return to_torch(value)
        if isinstance(value, dict):
            return {key: self.build(item) for key, item in value.items()}
        if not isinstance(value, PickledObject):
            return type(value)(map(self.build, value))
        if value.path == "torch.device":
            return torch.device("cpu")
        made, kind = Scripted(self, value.path), self.definition(value.path)
        if "__setstate__" in kind.methods:
            raise Unreadable(
                f"restores a {value.name} by code of its own; save its state dict, and give --architecture"
            )
        buffers, parameters = (
            ast.literal_eval(kind.values.get(name, "[]")) for name in ("__buffers__", "__parameters__")
        )
        for name, item in self.build(value.state).items():
            is_tensor = isinstance(item, torch.Tensor)
            holder = made._buffers if is_tensor and name in buffers else made._attributes
            holder = made._parameters if is_tensor and name in parameters else holder
            (made._modules if isinstance(item, Scripted) else holder)[name] = item
        return made

    def _define(self, prefix: str, body: list[ast.stmt]) -> None:
        for node in body:
            if isinstance(node, ast.FunctionDef):
                self._defined[f"{prefix}.{node.name}"] = self._screened(f"{prefix}.{node.name}", node)
            elif isinstance(node, ast.ClassDef):
                kind = self._defined[f"{prefix}.{node.name}"] = _Class()
                if "NamedTuple" in map(_dotted, node.bases):
                    kind.fields = [_dotted(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
                for member in node.body:
                    if isinstance(member, ast.FunctionDef):
                        kind.methods[member.name] = self._screened(f"{prefix}.{node.name}.{member.name}", member)
                    elif isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
                        target = member.targets[0] if isinstance(member, ast.Assign) else member.target
                        kind.values[_dotted(target)] = member.value

    def _screened(self, path: str, function: ast.FunctionDef) -> _Function:
        for node in (node for statement in function.body for node in ast.walk(statement)):
            if isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS):
                raise barred(f"a statement of the kind {type(node).__name__} in {path}")
            if isinstance(node, ast.If | ast.While | ast.For) and not path.startswith("__torch__.torch."):
                self._has_branches = True
            name = _dotted(node.func) if isinstance(node, ast.Call) else ""
            if name.startswith(("torch.", "ops.")) and name not in self._operators:
                namespace, _, short = name.replace("torch.", "aten.", 1).removeprefix("ops.").partition(".")
                is_plain = namespace == "aten" and short in _ONLY_OF_CONTAINERS
                self._operators[name] = partial(_apply, short, None if is_plain else operator(namespace, short))
            elif name in ("fork", "awaitable") or name.startswith("__torch__.torch.classes."):
                raise barred(name)
        return _Function(path, function)

    def call(self, function: _Function, *args: Any, **kwargs: Any) -> Any:
        arguments, outer = function.tree.args, LINE_IN_FILE.get()
        names = [each.arg for each in arguments.args]
        scope = {name: self.value(node, {}) for name, node in zip(names[::-1], arguments.defaults[::-1], strict=False)}
        scope |= dict(zip(names[: len(args)], args, strict=True)) | kwargs
        title = ".".join(part for part in function.path.split(".") if not part.startswith("___torch_mangle"))
        is_stock = title.startswith("__torch__.torch.")
        where = outer.text if is_stock and outer else f"the TorchScript of {title.removeprefix('__torch__.')}"
        with code_from_file():
            LINE_IN_FILE.set(Line(where, is_stock or not self._has_branches))
            self._run(function.tree.body, scope)
        return scope.get("return")

    def _run(self, statements: list[ast.stmt], scope: dict[str, Any]) -> None:
        for node in statements:
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self.value(value, scope), scope)
                case ast.Return(ast.expr() as value):
                    scope["return"] = self.value(value, scope)
                case ast.Expr(value):
                    self.value(value, scope)
                case ast.If(test, body, otherwise):
                    self._run(body if self._holds(test, node, scope) else otherwise, scope)
                case ast.For(target, items, body):
                    for item in self.value(items, scope):
                        self._assign(target, item, scope)
                        self._run(body, scope)
                case ast.While(test, body):
                    while self.value(test, scope):
                        self._run(body, scope)

    def _holds(self, test: ast.expr, branch: ast.If, scope: dict[str, Any]) -> bool:
        line = LINE_IN_FILE.get()
        last = [each[-1].value for each in (branch.body, branch.orelse) if each and isinstance(each[-1], ast.Expr)]
        with code_from_file():
            if line and any(isinstance(each, ast.Call) and "RaiseException" in _dotted(each.func) for each in last):
                LINE_IN_FILE.set(Line(line.text, may_read_values=True))
            return bool(self.value(test, scope))

    def _assign(self, target: ast.expr, value: Any, scope: dict[str, Any]) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item, scope)
            case ast.Attribute(owner, name):
                _as_object(self.value(owner, scope)).holder(name)[name] = value
            case _:
                raise barred(ast.unparse(target))

    def value(self, node: ast.expr, scope: dict[str, Any]) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return scope[name] if name in scope else _CONSTANTS[name]
            case ast.Attribute(ast.Name("CONSTANTS"), name):
                return self._constants[int(name[1:])]
            case ast.Attribute() if _dotted(node).startswith("__torch__."):
                return self._callable(self.definition(_dotted(node)))
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                if isinstance(found := self.value(owner, scope), tuple):
                    return found[found._fields.index(name)]  # type: ignore[attr-defined]
                return _as_object(found).attribute(name)
            case ast.List(items) | ast.Tuple(items):
                return (list if isinstance(node, ast.List) else tuple)(self.value(item, scope) for item in items)
            case ast.Dict(keys, values):
                return {self.value(k, scope): self.value(v, scope) for k, v in zip(keys, values, strict=True) if k}
            case ast.Subscript(items, index):
                return self.value(items, scope)[self.value(index, scope)]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, scope)
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [kind, given]):
                value, name = self.value(given, scope), _dotted(kind)
                return value.item() if isinstance(value, torch.Tensor) and name in ("int", "float", "number") else value
            case ast.Call(ast.Name("isinstance"), [given, kind]) if _dotted(kind) in _TYPES:
                return isinstance(self.value(given, scope), _TYPES[_dotted(kind)])
            case ast.Call(function, args, keywords):
                called = self._operators.get(_dotted(function)) or self.value(function, scope)
                if not (_dotted(function) in self._operators or isinstance(called, partial)):
                    raise barred(ast.unparse(function))
                named = {each.arg or "": self.value(each.value, scope) for each in keywords}
                return called(*(self.value(each, scope) for each in args), **named)
        raise barred(ast.unparse(node))

    def _callable(self, defined: _Class | _Function) -> Any:
        if isinstance(defined, _Function):
            return partial(self.call, defined)
        if defined.fields is None:
            raise barred("a class of its own inside forward")
        return partial(namedtuple("Named", defined.fields, rename=True))


def _as_object(value: Any) -> Scripted:
    if not isinstance(value, Scripted):
        raise barred(f"an attribute of a {type(value).__name__}")
    return value


def _apply(name: str, aten: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], list | tuple | dict | str) and name in _OF_CONTAINERS:
        return _OF_CONTAINERS[name](*args, **kwargs)
    if name in _OF_NUMBERS and all(isinstance(each, int | float | None) for each in args):
        return _OF_NUMBERS[name](*args)
    return aten(*args, **kwargs)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def traced_example(archive: Archive) -> Any:
    """Newer traces keep the shapes and types of their inputs."""

    def zeros(value: Any) -> Any:
        if isinstance(value, StoredTensor) and value.storage:
            check_size({value})
            return torch.zeros(value.shape, dtype=getattr(torch, value.storage.dtype.name))
        if isinstance(value, dict):
            return {key: zeros(item) for key, item in value.items()}
        return type(value)(map(zeros, value)) if isinstance(value, list | tuple) else value

    inputs = archive.unpickle("traced_inputs").get("forward") if "traced_inputs.pkl" in archive.members else None
    return tuple(zeros(inputs)) if inputs else None
