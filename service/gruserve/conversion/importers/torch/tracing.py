"""Calls the user's module on plain tensors, and exports it to ONNX with no size written into the graph."""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch

from gruserve.bundle import Array
from gruserve.conversion.importers.torch.framing import ExportableFraming
from gruserve.conversion.importers.torch.packing import exportable_packing
from gruserve.conversion.importers.user_code import blamed_on
from gruserve.errors import Refusal

_OPSET = 18
_INTO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_TORCH_FOLDER = Path(torch.__file__).parent


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from leaves(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name or 'output'}_{index}")


def refilled(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: refilled(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [refilled(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_asdict") else type(value)(items)
    return value


def copied_attributes(module: Any) -> dict[str, Any]:
    """Those in which a module could keep state of its own, which it may write in place."""
    return {
        name: refilled(value, (tensor.clone() for _, tensor in leaves(value, "")))
        for name, value in vars(module).items()
        if type(value) in (torch.Tensor, list, tuple, dict) and name not in _OF_EVERY_MODULE
        if not any(isinstance(tensor, torch.nn.Parameter) for _, tensor in leaves(value, ""))
    }


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives a flat tuple of tensors. The example is one argument of `forward`, or a tuple of them."""

    def __init__(self, model: Any, example: Any) -> None:
        super().__init__()
        self.model = model
        self.example = tuple(example) if isinstance(example, tuple | list) else (example,)
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names += [f"input_{index}" for index in range(len(names), len(self.example))]
        self.inputs = dict(
            leaf for name, value in zip(names, self.example, strict=False) for leaf in leaves(value, name)
        )
        self.eval()
        self._state_buffers: list[tuple[Any, str]] = []

    def forget_saved_state(self) -> list[str]:
        """A buffer that a call changes is state, and starts from zeros. Returns the names of those."""
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with self.restored():
            self.model(*refilled(self.example, (tensor.clone() for tensor in self.inputs.values())))
            after = dict(self.model.named_buffers())
            changed = [name for name, buffer in before.items() if not torch.equal(buffer, after.get(name, buffer))]
        for owner, _, name in (name.rpartition(".") for name in changed):
            self._state_buffers.append((self.model.get_submodule(owner), name))
            self.model.get_submodule(owner)._buffers[name].zero_()
        return changed

    @contextmanager
    def restored(self) -> Iterator[None]:
        """State that the module keeps in its attributes is put back, so that every call starts alike."""
        kept = [(each, dict(vars(each)), dict(each._buffers)) for each in self.model.modules()]
        for each in self.model.modules():
            vars(each).update(copied_attributes(each))
        try:
            yield
        finally:
            for each, attributes, buffers in kept:
                vars(each).clear()
                vars(each).update(attributes)
                each._buffers.update(buffers)

    def named_outputs(self, *tensors: Any) -> dict[str, Any]:
        with self.restored():
            for each, name in self._state_buffers:
                each._buffers[name] = torch.zeros_like(each._buffers[name])
            return self.call(tensors)

    def call(self, tensors: Sequence[Any]) -> dict[str, Any]:
        results = leaves(self.model(*refilled(self.example, iter(tensors))), "")
        return {f"{name}_out" if name in self.inputs else name or "output": value for name, value in results}

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(*tensors).values())

    def run(self, arrays: list[Array]) -> list[Array]:
        with torch.no_grad():
            return [output.numpy() for output in self(*(torch.tensor(array) for array in arrays))]


class _ValuesIntoPython(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Finds a line that decides something by the inputs' values, which a trace would freeze."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.from_inputs = {id(tensor): tensor for tensor in inputs}
        self.found: str | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(tensor) in self.from_inputs for _, tensor in leaves([args, kwargs], "")):
            self.from_inputs |= {id(tensor): tensor for _, tensor in leaves(result, "")}
            caller = traceback.extract_stack(limit=2)[0]
            only_checks = (caller.line or "").startswith("assert ") or Path(caller.filename).is_relative_to(
                _TORCH_FOLDER
            )
            if getattr(function, "__name__", "") in _INTO_PYTHON and not only_checks:
                self.found = self.found or f"{caller.filename}, line {caller.lineno}"
        return result


def guess_example(model: Any, where: str) -> Any:
    """The first input, among those that its layers suggest, that the module accepts."""
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    for layer in model.modules():
        shapes = [(2, 16, getattr(layer, name)) for name in ("input_size", "in_features") if hasattr(layer, name)]
        if isinstance(layer, torch.nn.Conv1d):
            shapes = [(2, layer.in_channels, 64), (2, 64, layer.in_channels)]
        examples = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        for example in [torch.zeros(2, 16, dtype=torch.int64)] if isinstance(layer, torch.nn.Embedding) else examples:
            try:
                Flat(model, example).run([example.numpy()])
            except Exception:
                continue
            return example
    raise Refusal(f"the input of the module from {where} can't be told from its layers; return (model, example_input)")


def _split_evenly(graph: Any, x: Any, count: Any, axis: Any, _outputs: int) -> Any:
    """A cell cuts its gates apart so. The exporter's own form needs their size, which it loses with free axes."""
    axis = torch.onnx.symbolic_helper._get_const(axis, "i", "dim")
    return graph.op("Split", x, axis_i=axis, num_outputs_i=_outputs, outputs=_outputs)


def export(flat: Flat, file: Path, where: str) -> list[str]:
    """Returns warnings. The file declares the example's sizes, but its nodes take theirs from the inputs."""
    tensors = [tensor.detach() for tensor in flat.inputs.values()]
    if not tensors:
        raise Refusal(
            f"the example input from {where} holds no tensor; give a tensor, or a tuple of forward's arguments"
        )
    copies = [tensor.clone() for tensor in tensors]
    with blamed_on(f"calling the module from {where} on its example input"), torch.no_grad():
        states = flat.forget_saved_state()
        with _ValuesIntoPython(copies) as watcher:
            outputs = flat.named_outputs(*copies)
    if watcher.found:
        raise Refusal(
            f"{watcher.found} turns a tensor that depends on the input into a Python value, which an export would "
            "freeze; keep it a tensor (torch.where in place of if, no .item() or .tolist())"
        )
    if not outputs:
        raise Refusal(f"the module from {where} returns no tensor; return one, or a tuple or dict of them")
    torch.onnx.register_custom_op_symbolic("aten::unsafe_chunk", _split_evenly, _OPSET)
    free = {name: {axis: f"{name}_{axis}" for axis in range(tensor.ndim)} for name, tensor in flat.inputs.items()}
    with (
        blamed_on(f"exporting the module from {where} to ONNX"),
        warnings.catch_warnings(record=True) as caught,
        exportable_packing(flat.model) as extra,
        ExportableFraming(),
        flat.register_forward_hook(lambda module, inputs, results: (*results, *extra)),
        redirect_stdout(None),
    ):
        warnings.simplefilter("always")
        # The newer exporter writes the example's length into the graph.
        torch.onnx.export(
            flat, tuple(tensors), str(file), dynamo=False, opset_version=_OPSET, dynamic_axes=free,
            input_names=list(flat.inputs), output_names=list(outputs),
        )  # fmt: skip
    _declare_example(file, flat, len(outputs), where)
    lines = {
        f"{each.filename}, line {each.lineno}"
        for each in caught
        if issubclass(each.category, torch.jit.TracerWarning)
        and "Python boolean" in str(each.message)
        and not Path(each.filename).is_relative_to(_TORCH_FOLDER)
    }
    return [f"the condition at {line} is taken as it was for the example input" for line in sorted(lines)] + [
        f"the buffer {name!r} is state, so it starts from zeros and not from its saved value" for name in states
    ]


def _declare_example(file: Path, flat: Flat, output_count: int, where: str) -> None:
    model = onnx.load(file, load_external_data=False)
    del model.graph.output[output_count:]
    if unused := set(flat.inputs) - {value.name for value in model.graph.input}:
        raise Refusal(f"no output of the module from {where} depends on {min(unused)!r}; leave it out of the example")
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, flat.inputs[value.name].shape, strict=True):
            dim.dim_value = size
    file.write_bytes(model.SerializeToString())
