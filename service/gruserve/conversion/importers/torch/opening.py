"""Makes a module with its weights in it of each kind of file."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gruserve.checkpoints.pickles import Unreadable
from gruserve.conversion.importers.onnx.sandbox import limits_for
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.torch.calling import Subject
from gruserve.conversion.importers.torch.examples import with_likely_lengths
from gruserve.conversion.importers.torch.exported import Exported
from gruserve.conversion.importers.torch.files import Checkpoint, Form, reading
from gruserve.conversion.importers.torch.loading import USUAL_PLACES, fits_another, load_weights
from gruserve.conversion.importers.torch.pickled import Rebuilder, classes_in
from gruserve.conversion.importers.torch.script import Code, traced_example
from gruserve.conversion.importers.torch.weights import Contents, written
from gruserve.conversion.importers.user_code import blamed_on, call_architecture, source_digests
from gruserve.errors import Refusal
from gruserve.process import limited

# For one call of a module that came from a file.
CPU_SECONDS = 30.0


def from_architecture(request: Request, contents: Contents) -> tuple[Subject, Any]:
    """Also gives what makes its digest, once its state is forgotten."""
    assert request.architecture and request.function
    where = f"{request.architecture}:{request.function}"
    # Whatever the module draws at random and keeps out of its state dict is then the same on every conversion.
    torch.manual_seed(0)
    model, example = call_architecture(request.architecture, request.function)
    if not isinstance(model, torch.nn.Module):
        raise Refusal(f"{where} returned a {type(model).__name__}, but {request.source} needs a torch.nn.Module")
    model = unwrapped(model).eval()
    subject = Subject(
        model, f"the module from {where}", example, warnings=load_weights(model, contents, request.source)
    )
    return subject, partial(_code_digest, request.function, request.architecture)


def from_file(request: Request, checkpoint: Checkpoint, contents: Contents) -> tuple[Subject, Any]:
    file, archive = request.source, checkpoint.archive
    limits = partial(limited, *limits_for(file.stat().st_size, CPU_SECONDS))
    subject = partial(Subject, title=f"the module in {file}", limits=limits)
    classes = classes_in(request.custom_objects)
    with reading(file), blamed_on(f"rebuilding the module in {file}", unless=Unreadable), limits():
        if checkpoint.form is Form.EXPORT:
            assert archive
            model = Exported(archive, checkpoint.content)
            found = subject(model, example=model.example, any_size=False, declared_free=model.free)
        elif checkpoint.form is Form.SCRIPT:
            assert archive
            example = traced_example(archive)
            found = subject(Code(archive).build(checkpoint.content), example=example, any_size=example is None)
        else:
            found = subject(unwrapped(Rebuilder(classes)(_the_module(file, contents))).eval())
    if found.example is not None:
        found = replace(found, example=with_likely_lengths(found))
    if checkpoint.form is Form.PICKLE and fits_another(found.model, contents):
        found.warnings.extend(load_weights(found.model, contents, file))
    return found, partial(_file_digest, file, request.custom_objects)


def unwrapped(model: Any) -> Any:
    while (
        isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        or "_orig_mod" in model._modules
    ):
        model = model._modules.get("_orig_mod") or model.module
    return model


def weights_digest(model: Any, start: bytes) -> str:
    digest = hashlib.sha256(start)
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _the_module(file: Path, contents: Contents) -> Any:
    places = [place for place in contents.modules if place in USUAL_PLACES] or list(contents.modules)
    if len(places) > 1:
        raise Refusal(
            f"{file} holds several modules ({', '.join(map(written, places[:6]))}); give --architecture "
            "FILE.py:FUNCTION, for a module that has them as its attributes, or for the one to serve"
        )
    return contents.modules[places[0]]


def _code_digest(function: str, architecture: Path) -> bytes:
    return function.encode() + source_digests(architecture)


def _file_digest(file: Path, code: Path | None) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest() + (source_digests(code) if code else b"")
