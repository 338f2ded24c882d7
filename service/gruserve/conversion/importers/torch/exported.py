"""Runs the graph of a torch.export archive (.pt2), once its operators are screened."""

import inspect
import json
import math
import operator as arithmetic
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gruserve.checkpoints.pickles import Unreadable
from gruserve.conversion.importers.torch.calling import InputAxis
from gruserve.conversion.importers.torch.files import DTYPES, Archive
from gruserve.conversion.importers.torch.loading import to_torch
from gruserve.conversion.importers.torch.operators import barred, operator
from gruserve.conversion.importers.torch.places import LINE_IN_FILE, Line, code_from_file

_ON_SIZES: dict[str, Callable[..., Any]] = {
    f"_operator.{name}": getattr(arithmetic, name)
    for name in "add sub mul floordiv truediv mod neg eq ne lt le gt ge and_ or_ getitem".split()
} | {
    "_operator.pow": math.pow, "math.trunc": math.trunc, "math.floor": math.floor, "math.ceil": math.ceil,
    "torch.sym_int": int, "torch.sym_float": float, "torch.sym_not": arithmetic.not_, "torch.sym_min": min,
    "torch.sym_max": max, "torch._sym_sqrt": math.sqrt,
}  # fmt: skip
_BLOCKS = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_GIVEN_AS_THEY_ARE = re.compile(r"as_(int|float|bool|string)s?")


class Exported(torch.nn.Module):  # type: ignore[misc]
    """example: zeros of the shapes that it was exported with. free: the axes that were declared dynamic."""

    def __init__(self, archive: Archive, stored: dict[str, Any]) -> None:
        super().__init__()
        file = next(
            (name for name in archive.members if re.fullmatch(r"models/model\.json|serialized_exp.*json", name)),
            "models/model.json",
        )
        module = json.loads(archive.text(file))["graph_module"]
        graph, signature = module["graph"], module["signature"]
        operators = dict(_screened(graph))
        # In a closure, where the search for state doesn't look.
        self._program: Callable[[], Any] = lambda: (graph, signature, operators)
        self._out_spec = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        self._held: dict[str, str] = {}
        self.example: list[Any] = []
        self.forward_parameters: list[inspect.Parameter] = []
        self.free: dict[InputAxis, str] = {}
        for kind, spec in map(_chosen, signature["input_specs"]):
            if kind == "user_input" and "as_tensor" in spec["arg"]:
                self._take(name := spec["arg"]["as_tensor"]["name"], graph["tensor_values"][name])
            elif kind in ("parameter", "buffer", "tensor_constant"):
                self._held[spec["arg"]["name"]] = name = spec[f"{kind}_name"]
                owner, leaf = self._owner(name)
                (owner._parameters if kind == "parameter" else owner._buffers)[leaf] = to_torch(stored[name])
            elif kind != "constant_input" and not _GIVEN_AS_THEY_ARE.fullmatch(_chosen(spec["arg"])[0]):
                raise barred(f"an input of the kind {kind}")

    def _take(self, name: str, meta: dict[str, Any]) -> None:
        shape = []
        for axis, (kind, size) in enumerate(map(_chosen, meta["sizes"])):
            if kind == "as_expr":
                self.free[len(self.example), axis] = "_".join(re.findall(r"[su]\d+", size["expr_str"]))
            shape.append(size["hint"]["as_int"] if kind == "as_expr" else size)
        if math.prod(shape) > 2**28:
            raise Unreadable(f"was exported with an input of {shape}; export it with a smaller one")
        self.example.append(torch.zeros(shape, dtype=_dtype(meta["dtype"])))
        self.forward_parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY))

    def _owner(self, name: str) -> tuple[Any, str]:
        *parents, leaf = name.split(".")
        owner = self
        for parent in parents:
            owner = owner._modules.setdefault(parent, torch.nn.Module())
        return owner, leaf

    def forward(self, *tensors: Any) -> Any:
        graph, signature, operators = self._program()
        values = {each.name: tensor for each, tensor in zip(self.forward_parameters, tensors, strict=True)}
        for name, (owner, leaf) in zip(self._held, map(self._owner, self._held.values()), strict=True):
            values[name] = (owner._parameters | owner._buffers)[leaf]
        with code_from_file():
            results, outputs = _run(graph, operators, values), []
        for (kind, spec), result in zip(map(_chosen, signature["output_specs"]), results, strict=True):
            if kind == "user_output":
                outputs.append(result)
            elif kind in ("buffer_mutation", "parameter_mutation"):
                owner, leaf = self._owner(spec[kind.replace("mutation", "name")])
                (owner._buffers if leaf in owner._buffers else owner._parameters)[leaf] = result
        return _nested(self._out_spec, iter(outputs))


def _chosen(union: dict[str, Any]) -> tuple[str, Any]:
    return next((kind, value) for kind, value in union.items() if value is not None)


def _screened(graph: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for node in graph["nodes"]:
        target = node["target"]
        if target == _BLOCKS:
            yield from _screened(node["inputs"][1]["arg"]["as_graph"]["graph"])
        elif target in _ON_SIZES:
            yield target, _ON_SIZES[target]
        elif named := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", target):
            if named[3] not in (found := operator(named[1], named[2])).overloads():
                raise barred(target)
            yield target, getattr(found, named[3])
        elif target.startswith("torch.ops.higher_order."):
            raise Unreadable(
                f"branches or loops on values with {target[23:99]}; use tensor operations, such as torch.where"
            )
        else:
            raise barred(target)


def _run(graph: dict[str, Any], operators: dict[str, Any], values: dict[str, Any]) -> list[Any]:
    for node in graph["nodes"]:
        lines = re.findall(
            r'File "(?:[^"]*[/\\])?([^"/\\]*)", line (\d+)',
            re.sub(r'File "[^"]*[/\\]torch[/\\]', "", node["metadata"].get("stack_trace", "")),
        )
        LINE_IN_FILE.set(Line("{}, line {}".format(*lines[-1])[:200] if lines else "the exported graph", True))
        if node["target"] == _BLOCKS:
            inner, given = node["inputs"][1]["arg"]["as_graph"]["graph"], node["inputs"][2:]
            scope: dict[str, Any] = {}
            _bind(inner["inputs"], [_argument(each["arg"], values) for each in given], scope)
            _bind(node["outputs"], _run(inner, operators, scope), values)
            continue
        arguments = {each["name"]: _argument(each["arg"], values) for each in node["inputs"]}
        if node["target"] in _ON_SIZES:
            result = operators[node["target"]](*(_argument(each["arg"], values) for each in node["inputs"]))
        else:
            result = operators[node["target"]](**arguments)
        _bind(node["outputs"], result if len(node["outputs"]) > 1 else [result], values)
    return [_argument(each, values) for each in graph["outputs"]]


def _argument(union: dict[str, Any], values: dict[str, Any]) -> Any:
    kind, value = _chosen(union)
    if kind in ("as_tensor", "as_name"):
        return values[value if isinstance(value, str) else value["name"]]
    if kind == "as_tensors":
        return [values[each["name"]] for each in value]
    if re.fullmatch(r"as_(sym_\w+|optional_tensor)s", kind):
        return [_argument(each, values) for each in value]
    if re.fullmatch(r"as_(sym_\w+|optional_tensor)", kind):
        return _argument(value, values)
    if kind in ("as_float", "as_floats"):  # Infinity is written as text.
        return list(map(float, value)) if isinstance(value, list) else float(value)
    if kind == "as_scalar_type":
        return _dtype(value)
    if kind == "as_complex":
        return complex(value["real"], value["imag"])
    plain = {"as_none": None, "as_device": torch.device("cpu"), "as_layout": torch.strided}
    plain["as_memory_format"] = torch.contiguous_format
    if kind not in plain and not _GIVEN_AS_THEY_ARE.fullmatch(kind):
        raise barred(f"an argument of the kind {kind}")
    return plain.get(kind, value)


def _bind(targets: list[dict[str, Any]], results: Any, values: dict[str, Any]) -> None:
    for (kind, target), result in zip(map(_chosen, targets), results, strict=False):
        if kind == "as_tensors":
            values |= {each["name"]: item for each, item in zip(target, result, strict=True)}
        elif kind != "as_none":
            values[target.get("name") or target.get("as_name")] = result


def _dtype(number: int) -> Any:
    return getattr(torch, DTYPES[number].name)


def _nested(spec: dict[str, Any], outputs: Iterator[Any]) -> Any:
    if spec["type"] is None:
        return next(outputs)
    items = [_nested(child, outputs) for child in spec["children_spec"]]
    keys = json.loads(spec["context"]) if "dict" in spec["type"].lower() else None
    return dict(zip(keys, items, strict=True)) if keys else items
