"""The bundle directory: bundles by version, for restarts and for replicas to share.

    VERSION/                a bundle; VERSION-DIGEST/ is another of the same version, such as one with other labels
    .sources/DIGEST         which bundle was made from the files with this digest
    .served/NAME-VERSION    which bundle was served under the name with this digest
    .latest/DIGEST          which bundle was last served from the place with this digest

Everything appears by one rename, so no reader sees half of it, and any number of servers may write at once.
"""

import contextlib
import hashlib
import logging
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import filelock
import msgspec
import platformdirs

from gruserve.checkpoints.discovery import BUNDLE_DIR_MARK, digest_of, files_under
from gruserve.errors import Refusal

STAGING = ".staging"
ABANDONED_AFTER_S = 24 * 3600
LOCK_PATIENCE_S = 120

log = logging.getLogger("gruserve.engine")


class Pointer(msgspec.Struct, omit_defaults=True):
    format_version: Literal[1]
    bundle: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+(-[0-9a-f]+)?\Z")]
    has_model_toml: bool = False


class BundleStore:
    def __init__(self, root: Path | None) -> None:
        """With no root, the user's cache; where that can't be written, a folder that lasts as long as the process."""
        self.root = (root or platformdirs.user_cache_path("gruserve") / "bundles").absolute()
        try:
            self._tidy()
        except OSError as error:
            problem = f"bundles can't be kept in {self.root} ({error.strerror})"
            if root is not None:
                raise Refusal(f"{problem}; give --bundle-dir a folder that can be written") from error
            log.warning("%s, so old versions will not outlast a restart; set --bundle-dir", problem)
            with contextlib.suppress(OSError):
                self.root = Path(tempfile.mkdtemp(prefix="gruserve-"))
                weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A free path, on the bundle store's file system, that is cleared afterwards."""
        (self.root / STAGING).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root / STAGING, ignore_cleanup_errors=True) as folder:
            yield Path(folder, "staged")

    @contextlib.contextmanager
    def turn(self, source_digest: str) -> Iterator[None]:
        """Spares workers and replicas from converting the same files at once. Nothing is wrong if they do."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                lock = filelock.FileLock(self.root / STAGING / f"{source_digest}.lock", timeout=LOCK_PATIENCE_S)
                held.enter_context(lock)
            yield

    def keep(self, staged: Path, version: str, source_digest: str) -> Path:
        content = _digest_of_folder(staged)
        first, other = self.root / version, self.root / f"{version}-{content[:16]}"
        if _move_in(staged, first, content):
            kept = first
        else:
            kept = other
            if not _move_in(staged, other, content):
                # Its content no longer matches its name.
                shutil.rmtree(other)
                staged.rename(other)
        self._point(self.root / ".sources" / source_digest, kept)
        return kept

    def made_from(self, source_digest: str) -> Path | None:
        return self._follow(self.root / ".sources" / source_digest)

    def record_served(self, name: str, version: str, kept: Path) -> None:
        self._point(self._served_file(name, version), kept)

    def served_as(self, name: str, version: str) -> Path | None:
        return self._follow(self._served_file(name, version)) if re.fullmatch("[0-9a-f]{16,64}", version) else None

    def record_latest(self, place: str, kept: Path, has_model_toml: bool) -> None:
        self._point(self._latest_file(place), kept, has_model_toml)

    def latest_had_model_toml(self, place: str) -> bool:
        pointer = _read_pointer(self._latest_file(place))
        return pointer is not None and pointer.has_model_toml

    def latest(self, place: str) -> Path | None:
        return self._follow(self._latest_file(place))

    def _latest_file(self, place: str) -> Path:
        return self.root / ".latest" / hashlib.sha256(_bytes(place)).hexdigest()

    def _served_file(self, name: str, version: str) -> Path:
        return self.root / BUNDLE_DIR_MARK / f"{hashlib.sha256(_bytes(name)).hexdigest()[:32]}-{version}"

    def _point(self, file: Path, kept: Path, has_model_toml: bool = False) -> None:
        pointer = Pointer(1, kept.name, has_model_toml)
        if _read_pointer(file) != pointer:
            file.parent.mkdir(exist_ok=True)
            with self.staging() as draft:
                draft.write_bytes(msgspec.json.encode(pointer))
                draft.replace(file)

    def _follow(self, file: Path) -> Path | None:
        pointer = _read_pointer(file)
        return self.root / pointer.bundle if pointer and (self.root / pointer.bundle).is_dir() else None

    def _tidy(self) -> None:
        """Proves that the bundle store can be written, and clears what killed servers left."""
        with self.staging():
            (self.root / BUNDLE_DIR_MARK).mkdir(exist_ok=True)
            for left in (self.root / STAGING).iterdir():
                with contextlib.suppress(OSError):
                    if time.time() - left.stat().st_mtime > ABANDONED_AFTER_S:
                        shutil.rmtree(left) if left.is_dir() else left.unlink()


def _read_pointer(file: Path) -> Pointer | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Pointer)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _digest_of_folder(folder: Path) -> str:
    return digest_of(files_under(folder), folder)


def _move_in(staged: Path, target: Path, content: str) -> bool:
    """Whether `target` now holds that content, put there by us or by anyone else."""
    try:
        staged.rename(target)
    except OSError:
        if not target.is_dir():
            raise
        return _digest_of_folder(target) == content
    return True


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
