"""What a Keras file holds, taken out of its container: HDF5, a zip, a folder, or shards."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

from gruserve.checkpoints.content import MAX_JSON_BYTES, Kind
from gruserve.checkpoints.discovery import files_of
from gruserve.conversion.importers.keras.documents import Damaged, Unreadable, as_model_entry, parse_json
from gruserve.conversion.importers.keras.era import KERAS_1, KERAS_3, parse_stamp
from gruserve.conversion.importers.keras.hdf5 import Allowance, Hdf5, open_hdf5
from gruserve.conversion.importers.keras.listed_weights import Listed
from gruserve.conversion.importers.keras.stored import Stored
from gruserve.conversion.importers.keras.tree_weights import Tree
from gruserve.conversion.importers.keras.values import leaves

MAX_MEMBERS = 10_000
_IN_MEMORY_BYTES = 16 * 2**20

Opener = Callable[[str], IO[bytes]]


def read_keras_file(source: Path, kind: Kind) -> Stored:
    stored_bytes = sum(file.stat().st_size for file in files_of(source))
    if kind is Kind.HDF5:
        with source.open("rb") as stream, open_hdf5(stream, Allowance(stored_bytes)) as file:
            return _read_hdf5(file)
    if kind is Kind.KERAS_SHARDS:
        tree = _read_shards(_folder_opener(source.parent), source.name, Allowance(stored_bytes))
        return Stored("Keras sharded weights", None, tree, KERAS_3)
    if kind is Kind.KERAS_FOLDER:
        members = [file.relative_to(source).as_posix() for file in files_of(source)]
        return _read_archive(members, _folder_opener(source), Allowance(stored_bytes))
    with zipfile.ZipFile(source) as archive:
        _check_members(archive.infolist(), Allowance(stored_bytes))
        return _read_archive(archive.namelist(), archive.open, Allowance(stored_bytes))


def _read_hdf5(file: Hdf5) -> Stored:
    root = "model_weights" if file.has("model_weights") else "."
    if file.names(root, "layer_names") is None:
        tree = Tree()
        tree.read(file)
        if not tree.arrays:
            found = ", ".join([path for path in file.paths if "/" not in path][:6]) or "nothing"
            raise Unreadable(f"is an HDF5 file that holds no Keras weights (it holds {found})")
        return Stored("Keras weights", None, tree, KERAS_3 if tree.by_keras_3 else None)
    listed = Listed.read(file, root)
    stamp = file.text(".", "keras_version") or file.text(root, "keras_version")
    backend = file.text(".", "backend") or file.text(root, "backend")
    era = parse_stamp(stamp, backend) if stamp else None
    names = [weight.name for weights in listed.layers.values() for weight in weights]
    if era is None and names and not any("/" in name for name in names):
        era = KERAS_1
    if era is not None and era.major == 1 and not any(name.endswith(":0") for name in names):
        era = replace(era, backend="theano")
    config = file.text(".", "model_config")
    if config is None:
        return Stored("Keras HDF5 weights", None, listed, era)
    return Stored("Keras HDF5", as_model_entry(parse_json(config)), listed, era)


def _read_archive(members: list[str], open_member: Opener, allowance: Allowance) -> Stored:
    tree = Tree()
    if "model.weights.h5" in members:
        with _open_weights(open_member, "model.weights.h5", allowance) as file:
            tree.read(file)
    elif "model.weights.json" in members:
        tree = _read_shards(open_member, "model.weights.json", allowance)
    elif "model.weights.npz" in members:
        raise Unreadable("keeps its weights as pickles in model.weights.npz, which are never opened")
    else:
        raise Unreadable("is a Keras archive without its model.weights.h5")
    for member in members:
        folder, _, path = member.replace("\\", "/").partition("/")
        if folder == "assets" and path.endswith("/vocabulary.txt"):
            tree.assets[tree.normal_path(path)] = _read_small(open_member, member)
    architecture = era = None
    if "config.json" in members:
        architecture = as_model_entry(parse_json(_read_small(open_member, "config.json")))
    if "metadata.json" in members:
        stamp = parse_json(_read_small(open_member, "metadata.json")).get("keras_version")
        era = parse_stamp(str(stamp)) if stamp else None
    return Stored("Keras archive", architecture, tree, era)


def _read_shards(open_member: Opener, index: str, allowance: Allowance) -> Tree:
    tree = Tree()
    for shard in sorted(set(leaves(parse_json(_read_small(open_member, index))["weight_map"]))):
        with _open_weights(open_member, shard, allowance) as file:
            tree.read(file)
    return tree


@contextmanager
def _open_weights(open_member: Opener, member: str, allowance: Allowance) -> Iterator[Hdf5]:
    with open_member(member) as stream, tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
        # HDF5 seeks a lot, which a zip member does slowly. Copying it also checks its CRC.
        if isinstance(stream, zipfile.ZipExtFile):
            shutil.copyfileobj(stream, copy)
        with open_hdf5(copy if isinstance(stream, zipfile.ZipExtFile) else stream, allowance) as file:
            yield file


def _read_small(open_member: Opener, member: str) -> bytes:
    with open_member(member) as stream:
        content = stream.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise Unreadable(f"holds a {member} larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
    return content


def _check_members(members: list[zipfile.ZipInfo], allowance: Allowance) -> None:
    if len(members) > MAX_MEMBERS:
        raise Unreadable(f"holds more files than the limit of {MAX_MEMBERS:,}")
    if len({member.filename for member in members}) < len(members):
        raise Unreadable("holds two files of the same name")
    for member in members:
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise Unreadable(f"holds the path {member.filename!r}, which points outside the archive")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable(f"packs {member.filename!r} by another method than deflate")
        allowance.spend(member.file_size)


def _folder_opener(folder: Path) -> Opener:
    def open_member(member: str) -> IO[bytes]:
        file = folder / member
        if not file.resolve().is_relative_to(folder.resolve()):
            raise Unreadable(f"refers to {member!r}, which lies outside its folder and is never read")
        if not file.is_file():
            raise Damaged(f"lacks its file {member!r}")
        return file.open("rb")

    return open_member
