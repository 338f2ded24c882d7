"""Looks at the served paths, and says which files each model's name stands for right now."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from gruserve.bundle import MANIFEST, ONNX_GRAPH, PROBES, SAVED_MODEL, is_bundle
from gruserve.checkpoints.discovery import files_of, find_models, home_of, name_of, numbered_in
from gruserve.errors import Refusal
from gruserve.processing.model_toml import processing_files

Stamp: TypeAlias = tuple[int, int, int, int] | None


@dataclass(frozen=True)
class Source:
    """Two are equal only if none of the files was touched in between. `root` is the served path that it is under.

    numbered: for a model with numbered folders, the checkpoint in each. `path` is one of them.
    """

    name: str
    root: Path
    path: Path
    is_bundle: bool
    files: tuple[Path, ...]
    stamps: tuple[Stamp, ...]
    numbered: tuple[tuple[int, Path], ...] = ()

    @property
    def number(self) -> int | None:
        return next((number for number, path in self.numbered if self.path in (path, path.parent)), None)

    def version(self, number: int) -> "Source":
        """That folder's files, as they are now."""
        path = dict(self.numbered)[number]
        bundle = next((folder for folder in (path, path.parent) if _has_bundle_parts(folder, False)), None)
        return replace(_look_at(self.name, self.root, bundle or path, bundle is not None), numbered=self.numbered)

    def check_unchanged(self) -> None:
        if _look_at(self.name, self.root, self.path, self.is_bundle).stamps != self.stamps:
            raise Refusal(f"{self.path} changed while it was being read; let the copy finish")


@dataclass(frozen=True)
class Scan:
    sources: dict[str, Source]
    problems: dict[str, str]

    @property
    def names(self) -> set[str]:
        return self.sources.keys() | self.problems.keys()


def scan(roots: Sequence[Path], serving: Mapping[str, Source]) -> Scan:
    """`serving` has the last source of each name that is being served. Only deleting its files takes one away."""
    found: defaultdict[str, dict[Path, Source]] = defaultdict(dict)
    problems: dict[str, str] = {}
    bundles = {source.path for source in serving.values() if source.is_bundle}
    for root in roots:
        try:
            for source in _sources_under(root, bundles):
                found[source.name].setdefault(Path(os.path.realpath(source.path)), source)
        except (Refusal, OSError) as error:
            # A volume that is away for a moment must not take its models down.
            problems |= {name: str(error) for name, source in serving.items() if source.root == root}

    sources = {}
    for name, by_path in found.items():
        rivals = list(by_path.values())
        if len(rivals) > 1:
            paths = " and ".join(str(rival.path) for rival in rivals)
            problems[name] = f"{paths} would share the name {name!r}; rename or remove one"
            rivals = [rival for rival in rivals if name in serving and rival.path == serving[name].path]
        if rivals:
            sources[name] = rivals[0]
    for name, last in serving.items():
        # Its file may have been overwritten with something that no longer looks like a model.
        if name not in sources and name not in problems and _is_there(last.path):
            sources[name] = replace(_look_at(name, last.root, last.path, last.is_bundle), numbered=last.numbered)
    return Scan(sources, problems)


def check_paths(roots: Sequence[Path], first: Scan) -> set[str]:
    """Refuses paths that can't be served together. Returns the names of the models that were given one by one."""
    for root in roots:
        try:
            _find(root)
        except OSError as error:
            raise Refusal(f"{root} can't be read ({error.strerror}); check its permissions") from error
    if first.problems:
        raise Refusal("\n".join(first.problems.values()))
    return {name for name, source in first.sources.items() if source.path in roots}


def _sources_under(root: Path, known_bundles: set[Path]) -> Iterator[Source]:
    # A copy that was cut short leaves a bundle's model.onnx, which must not pass for a checkpoint of its own.
    def in_bundle(folder: Path) -> bool:
        return folder.is_relative_to(root) and _has_bundle_parts(folder, folder in known_bundles)

    if in_bundle(root):
        yield _look_at(name_of(root), root, root, True)
        return
    for name, path in _find(root).items():
        home = home_of(path)
        numbered = tuple(numbered_in(home).items()) if home and home.is_relative_to(root) else ()
        # Numbered folders beside other models, right in a served folder, are models of their own.
        if not numbered or path != numbered[-1][1] or (home == root and name != name_of(root)):
            numbered = ()
        if in_bundle(path):
            source = _look_at(name, root, path, True)
        elif in_bundle(path.parent):
            source = _look_at(name if numbered else name_of(path.parent), root, path.parent, True)
        else:
            source = _look_at(name, root, path, False)
        yield replace(source, numbered=numbered)


def _find(root: Path) -> dict[str, Path]:
    if root.is_dir():
        # A folder that can't be listed must not pass for an empty one.
        os.scandir(root).close()
    return find_models(root)


def _has_bundle_parts(folder: Path, was_bundle: bool) -> bool:
    try:
        if is_bundle(folder):
            return True
        if any((folder / graph).exists() for graph in (ONNX_GRAPH, SAVED_MODEL)):
            if was_bundle or (folder / PROBES).exists():
                return True
            with (folder / MANIFEST).open("rb") as manifest:
                return b'"format_version"' in manifest.read(64)
    except OSError:
        pass
    return False


def _look_at(name: str, root: Path, path: Path, as_bundle: bool) -> Source:
    try:
        files = set(files_of(path))
        if not as_bundle:
            files.update(processing_files(path))
            files.update(*(_importable_from(folder) for folder in {f.parent for f in files if f.suffix == ".py"}))
    except OSError:
        files = {path}
    ordered = tuple(sorted(files))
    return Source(name, root, path, as_bundle, ordered, tuple(map(_stamp, ordered)))


def _importable_from(folder: Path) -> list[Path]:
    """Code that a model.toml names may import its neighbours."""
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    return [*folder.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]


def _is_there(path: Path) -> bool:
    try:
        return any(file.is_file() for file in files_of(path))
    except OSError:
        return True


def _stamp(file: Path) -> Stamp:
    """The change time catches a copy that kept the size and the modification time."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
