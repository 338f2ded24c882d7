"""Puts a finished bundle into the folder that was asked for. It removes only what a conversion wrote there."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from gruserve.bundle import CUDA_GRAPH, KERAS_MODEL, MANIFEST, ONNX_GRAPH, PROBES, SAVED_MODEL, STEP_GRAPH, is_bundle
from gruserve.checkpoints.discovery import checkpoints_in, digest_of, files_of, files_under
from gruserve.errors import Refusal

# Checkpoints often have these names too, so a bundle lists the digests of its own.
EXPORTS = (SAVED_MODEL, KERAS_MODEL)
EXPORT_DIGESTS = ".exports"
# The manifest is the first to go and the last to come, so that parts of two bundles never pass for one.
PARTS = (MANIFEST, PROBES, ONNX_GRAPH, CUDA_GRAPH, STEP_GRAPH, *EXPORTS, EXPORT_DIGESTS)
STAGING_PREFIX = ".converting-"


@contextmanager
def staged(output: Path, source: Path, other_inputs: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """A folder whose files go to `output` only if all goes well, and a list that then holds any warnings."""
    try:
        output = Path(os.path.realpath(output))
        _check_is_free(output)
        _check_inputs_are_safe(output, source, other_inputs)
        nearest = next(folder for folder in (output, *output.parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=nearest) as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            new.mkdir()
            old.mkdir()
            warnings: list[str] = []
            yield new, warnings
            _check_is_free(output)
            warnings += _move_in(new, output, old)
    except OSError as error:
        raise Refusal(f"{output} can't be written ({error.strerror or error}); choose another --output") from error


def _check_is_free(output: Path) -> None:
    is_empty = output.is_dir() and all(entry.name.startswith(STAGING_PREFIX) for entry in output.iterdir())
    if output.exists() and not is_empty and not is_bundle(output):
        raise Refusal(f"{output} exists and is not a bundle, so it is left alone; choose a new or empty folder")


def _check_inputs_are_safe(output: Path, source: Path, other_inputs: Sequence[Path]) -> None:
    inputs = [source, *other_inputs]
    for checkpoint in checkpoints_in(source):
        # A SavedModel's folder may hold its own bundle.
        inputs += [] if Path(os.path.realpath(checkpoint)) in output.parents else files_of(checkpoint)
    parts = [output / name for name in PARTS if (output / name).exists()]
    for path in inputs:
        # Its parents as written may be links, which would go too.
        places = [*path.absolute().parents, path, *Path(os.path.realpath(path)).parents]
        for part in parts:
            if any(place.exists() and place.samefile(part) for place in places):
                raise Refusal(f"converting reads {path}, and the bundle would replace {part}; choose another --output")


def _move_in(new: Path, output: Path, old: Path) -> list[str]:
    if digests := [_digest(new / name) for name in EXPORTS if (new / name).exists()]:
        (new / EXPORT_DIGESTS).write_text("\n".join(digests))
    ours = (output / EXPORT_DIGESTS).read_text(errors="replace").split() if (output / EXPORT_DIGESTS).exists() else []
    moves, warnings = [], []
    for part in filter(os.path.lexists, (output / name for name in PARTS)):
        if part.name not in EXPORTS or _digest(part) in ours:
            moves.append((part, old / part.name))
        elif (new / part.name).exists():
            aside = next(path for n in count(1) if not os.path.lexists(path := output / f"{part.name}.{n}.bak"))
            moves.append((part, aside))
            warnings.append(f"{part} was not known to be an export of the old bundle, so it is kept as {aside.name}")
        else:
            warnings.append(f"{part} is left as it is, and is not an export of the new bundle")
    moves += [(new / name, output / name) for name in reversed(PARTS) if (new / name).exists()]
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for start, end in moves:
            start.rename(end)
            undo.callback(end.rename, start)
        undo.pop_all()
    return warnings


def _digest(export: Path) -> str:
    return digest_of(files_under(export) if export.is_dir() else [export], export.parent)
