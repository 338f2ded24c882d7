"""Reads a state dict as weights only, wherever in a checkpoint it lies."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gruserve.errors import Refusal

MAX_UNPACKED_BYTES = 2**31
_MAX_DEPTH = 4
_MAX_ENTRIES = 1000
_WAY_OUT = "in PyTorch, save the weights alone with torch.save(model.state_dict(), FILE), and give --architecture"


@dataclass(frozen=True)
class Checkpoint:
    """state_dicts: each by the keys that lead to it, such as "model_state_dict"; "" is the file itself."""

    format: str
    state_dicts: dict[str, dict[str, Any]]


def read_checkpoint(file: Path) -> Checkpoint:
    with file.open("rb") as stream:
        head = stream.read(9)
    try:
        if head[8:] == b"{" and not head.startswith(b"PK\x03\x04"):
            from safetensors.torch import load_file

            kind, loaded = "safetensors", load_file(file)
        else:
            kind = "PyTorch state dict"
            if head.startswith(b"PK"):
                _check_archive(file)
            loaded = _load_weights_only(file)
    except Refusal:
        raise
    except Exception as error:
        reason = str(error).partition(". ")[0] or type(error).__name__
        raise Refusal(f"{file} is damaged, or is not a PyTorch checkpoint ({reason}); copy or save it again") from error
    state_dicts = dict(_state_dicts(loaded, "", 0, set()))
    if not state_dicts:
        raise Refusal(f"{file} holds a {type(loaded).__name__} with no state dict in it; {_WAY_OUT}")
    return Checkpoint(kind, state_dicts)


def _check_archive(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise Refusal(f"{file} is a TorchScript archive, which holds code; {_WAY_OUT}, or export it to ONNX")
        if any(re.search(r"(^|/)(archive_format|serialized_exported_program.json)$", m.filename) for m in members):
            raise Refusal(f"{file} is a torch.export archive, which holds code; {_WAY_OUT}, or export it to ONNX")
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise Refusal(f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES} bytes; {_WAY_OUT}")
        # PyTorch doesn't check these itself, and can be told to write zeros in their place.
        if any(member.CRC for member in members) and (damaged := archive.testzip()):
            raise Refusal(f"{file} is damaged: {damaged!r} doesn't match its checksum; copy it again")


def _load_weights_only(file: Path) -> Any:
    import torch

    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(_plain_data()):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if not named:
            raise ValueError(str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]) from error
        raise Refusal(
            f"{file} is a pickle of {named[1]}, such as a whole module, and loading that would run code; {_WAY_OUT}"
        ) from error


def _plain_data() -> list[Any]:
    """What training checkpoints keep beside the weights: a best score, or the command line."""
    from argparse import Namespace

    import numpy as np

    scalar = np.float64().__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *dtypes]


def _state_dicts(value: Any, path: str, depth: int, visited: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    import torch

    if depth > _MAX_DEPTH or id(value) in visited or not isinstance(value, Mapping | list | tuple):
        return
    visited.add(id(value))
    items = list(value.items() if isinstance(value, Mapping) else enumerate(value[:_MAX_ENTRIES]))
    tensors = {key: item for key, item in items if isinstance(key, str) and isinstance(item, torch.Tensor)}
    if tensors and "exp_avg" not in tensors and "momentum_buffer" not in tensors:
        yield path, tensors
    for key, item in items:
        yield from _state_dicts(item, f"{path}[{json.dumps(str(key))}]", depth + 1, visited)
