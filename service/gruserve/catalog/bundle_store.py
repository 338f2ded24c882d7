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
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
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


class Target(msgspec.Struct, omit_defaults=True):
    format_version: Literal[1]
    bundle: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+(-[0-9a-f]+)?\Z")]
    has_model_toml: bool = False


@dataclass(frozen=True)
class Pointer:
    """A file that names one of the store's bundles."""

    store: "BundleStore"
    file: Path

    def read(self) -> Target | None:
        try:
            return msgspec.json.decode(self.file.read_bytes(), type=Target)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def follow(self) -> Path | None:
        target = self.read()
        return folder if target and (folder := self.store.root / target.bundle).is_dir() else None

    def point_to(self, bundle: Path, has_model_toml: bool = False) -> None:
        if self.read() != (target := Target(1, bundle.name, has_model_toml)):
            self.file.parent.mkdir(exist_ok=True)
            with self.store.staging() as draft:
                draft.write_bytes(msgspec.json.encode(target))
                draft.replace(self.file)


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
    def conversion_lock(self, source_digest: str) -> Iterator[None]:
        """Spares workers and replicas from converting the same files at once. Nothing is wrong if they do."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                lock = filelock.FileLock(self.root / STAGING / f"{source_digest}.lock", timeout=LOCK_PATIENCE_S)
                held.enter_context(lock)
            yield

    def keep(self, staged: Path, version: str) -> Path:
        content = _digest_of_folder(staged)
        for kept in (self.root / version, self.root / f"{version}-{content[:16]}"):
            try:
                return staged.rename(kept)
            except OSError:
                if not kept.is_dir():
                    raise
            if _digest_of_folder(kept) == content:
                return kept
        # Its content no longer matches its name.
        shutil.rmtree(kept)
        return staged.rename(kept)

    def made_from(self, source_digest: str) -> Pointer:
        return Pointer(self, self.root / ".sources" / source_digest)

    def served_as(self, name: str, version: str) -> Pointer:
        return Pointer(self, self.root / BUNDLE_DIR_MARK / f"{_digest_of_text(name)[:32]}-{version}")

    def latest(self, place: str) -> Pointer:
        return Pointer(self, self.root / ".latest" / _digest_of_text(place))

    def _tidy(self) -> None:
        """Proves that the bundle store can be written, and clears what killed servers left."""
        with self.staging():
            (self.root / BUNDLE_DIR_MARK).mkdir(exist_ok=True)
            for left in (self.root / STAGING).iterdir():
                with contextlib.suppress(OSError):
                    if time.time() - left.stat().st_mtime > ABANDONED_AFTER_S:
                        shutil.rmtree(left) if left.is_dir() else left.unlink()


def _digest_of_folder(folder: Path) -> str:
    return digest_of(files_under(folder), folder)


def _digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
