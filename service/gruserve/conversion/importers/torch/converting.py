"""From a module to a program: its graph, its state, and the checks that only the module can give."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from gruserve.bundle import Array, Origin
from gruserve.bundle.closeness import FLOAT32_BOUND
from gruserve.bundle.laws import Predict
from gruserve.checkpoints.pickles import Unreadable
from gruserve.conversion.graph.program import Program
from gruserve.conversion.importers.onnx.adapt import Export, adapt
from gruserve.conversion.importers.onnx.graph_runner import Source, agree
from gruserve.conversion.importers.onnx.sandbox import Sandbox
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.state_pairs import takes_one_frame
from gruserve.conversion.importers.torch.calling import Flat, Subject, leaves
from gruserve.conversion.importers.torch.examples import flat_with_example
from gruserve.conversion.importers.torch.kept_state import KeptState, forget_saved_state
from gruserve.conversion.importers.torch.opening import unwrapped, weights_digest
from gruserve.conversion.importers.torch.packing import beside_a_full_row, with_lengths
from gruserve.conversion.importers.torch.places import first_line
from gruserve.conversion.importers.torch.snapshot import Snapshot
from gruserve.conversion.importers.torch.tracing import Traced, Tracer
from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.files import digest_of
from gruserve.conversion.onnx.runtime import open_session
from gruserve.errors import GruserveError, Refusal


def convert_module(
    request: Request, subject: Subject, code_digest: Callable[[], bytes] | None, origin: Origin, sandbox: Sandbox | None
) -> Imported:
    """code_digest: of all but the weights that decides the answers. Without it, the graph is taken for that."""
    with ExitStack() as stack:
        sandbox = sandbox or stack.enter_context(closing(Sandbox()))
        try:
            return _Conversion(request, subject, code_digest, origin, sandbox).imported()
        except Unreadable as error:
            raise Refusal(f"{request.source} {error}") from error
        except GruserveError:
            raise
        except (Exception, SystemExit) as error:
            raise Refusal(f"calling {subject.title} on its example failed with {first_line(error)}") from error


@contextmanager
def borrowed(model: Any, example: Any) -> Iterator[Callable[[Request], Imported]]:
    """Gives its importer. A module on a GPU is copied. One on the CPU is used as it is, and put back as it was."""

    def on_cpu(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(on_cpu, value))
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    model = unwrapped(model)
    if any(tensor.device.type != "cpu" for tensor in (*model.parameters(), *model.buffers())):
        held = (
            x
            for module in model.modules()
            for _, x in leaves(list(vars(module).values()))
            if not isinstance(x, torch.nn.Parameter)
        )
        model = deepcopy(model, {id(x): x.detach().cpu() for x in held}).cpu()
    as_found = Snapshot(model)
    try:
        subject = Subject(model.eval(), f"the {type(model).__name__}", on_cpu(example))
        origin = Origin("PyTorch module", f"PyTorch {torch.__version__}")
        yield lambda request: convert_module(request, subject, None, origin, None)
    finally:
        as_found.restore()


@dataclass
class _Conversion:
    request: Request
    subject: Subject
    code_digest: Callable[[], bytes] | None
    origin: Origin
    sandbox: Sandbox

    def imported(self) -> Imported:
        flat, title = flat_with_example(self.subject), self.subject.title
        if not flat.inputs:
            raise Refusal(
                f"the example input of {title} holds no tensor; give a tensor, or a tuple of forward's arguments"
            )
        self.subject.warnings.extend(forget_saved_state(flat))
        kept = KeptState(flat)
        if not kept.answers[0]:
            raise Refusal(f"{title} returns no tensor; return one, or a tuple or dict of them")
        self.subject.warnings.extend(kept.warnings())
        plain = self._import(flat, self.request)
        program = _program(plain)
        if not kept.exists or (not self.request.state_pairs and kept.is_that_of_a_stream(program.signature)):
            return plain
        module, own = kept.exposed(), self.request.state_pairs
        pairs = (*own, *((name, f"{name}_out") for name in module.names))
        try:
            imported = self._import(module, replace(self.request, state_pairs=pairs, keeps_replies=not own))
        except Refusal as refusal:
            why = str(refusal).removeprefix(f"{self.request.source}: ").partition("; ")[0]
            raise kept.refusal(why.replace(" with these --state pairs", "").replace(" with --state", "")) from refusal
        # A time axis changes no answer, and so no version. Carrying more state in a sequence does.
        keeps_version = not own and takes_one_frame(program.signature)
        return (
            replace(imported, model=replace(_program(imported), digest=program.digest)) if keeps_version else imported
        )

    def _import(self, flat: Flat, request: Request) -> Imported:
        tracer = Tracer(flat)
        traced = tracer.trace()
        if traced.translated.packs:
            with suppress(Refusal):
                imported = self._adapt(flat, traced, request, beside_a_full_row(flat, traced.translated))
                if program := with_lengths(flat, _program(imported), traced.translated):
                    return replace(imported, model=program)
            return self._adapt(flat, tracer.trace(simplifies_packing=False), request)
        if self._gives_the_example(flat, traced):
            imported = self._adapt(flat, traced, request)
            if not traced.moved_loop or any(x.time_axis is not None for x in _program(imported).signature.inputs):
                return _with_lone_rows_squeezed(flat, imported) if not request.state_pairs else imported
        return self._adapt(flat, tracer.trace(as_example=True), request)

    def _gives_the_example(self, flat: Flat, traced: Traced) -> bool:
        """Code may treat an axis of length 1 in a way of its own."""
        if traced.moved_loop or not any(1 in x.shape for x in flat.inputs.values()):
            return True
        rng = np.random.default_rng(0)
        arrays = [x.numpy() for x in flat.inputs.values()]
        arrays = [np.asarray(rng.uniform(0.05, 1, x.shape), x.dtype) if x.dtype.kind == "f" else x for x in arrays]
        try:
            wanted = flat.run(arrays)
            got: list[Array] = open_session(traced.translated.model.SerializeToString()).run(
                None, dict(zip(flat.inputs, arrays, strict=True))
            )
        except Exception:
            return True
        return agree(list(map(np.squeeze, got)), list(map(np.squeeze, wanted)), 10 * FLOAT32_BOUND)

    def _adapt(self, flat: Flat, traced: Traced, request: Request, run: Predict | None = None) -> Imported:
        model, subject = traced.translated.model, self.subject
        used = {name for node in model.graph.node for name in edit.reads(node)}
        if unused := set(flat.inputs) - used - {name for name, _ in request.state_pairs}:
            raise Refusal(f"no output of {subject.title} depends on {min(unused)!r}; leave it out of the example")
        digest = weights_digest(subject.model, self.code_digest() if self.code_digest else digest_of(model).encode())
        source = Source(f"PyTorch {torch.__version__}", run or flat.run, subject.any_size)
        with tempfile.TemporaryDirectory(prefix="gruserve-") as folder:
            (file := Path(folder, "exported.onnx")).write_bytes(model.SerializeToString())
            warnings = (*subject.warnings, *traced.warnings)
            return adapt(request, Export(file, self.origin, digest, source, warnings), self.sandbox)


def _with_lone_rows_squeezed(flat: Flat, imported: Imported) -> Imported:
    """If the example is one row and `squeeze()` took that axis from an output, replies to one row lack it too."""
    signature, example = _program(imported).signature, [x.numpy() for x in flat.inputs.values()]
    sizes = dict(zip(signature.inputs[0].shape, example[0].shape, strict=True))
    if not signature.batches or sizes["batch"] > 1 or sizes.get("time") == 1:
        return imported
    outputs = tuple(
        msgspec.structs.replace(tensor, squeezed=y.ndim + 1 == len(tensor.shape))
        for tensor, y in zip(signature.outputs, flat.run(example), strict=True)
    )
    return replace(
        imported, model=replace(_program(imported), signature=msgspec.structs.replace(signature, outputs=outputs))
    )


def _program(imported: Imported) -> Program:
    assert isinstance(imported.model, Program)
    return imported.model
