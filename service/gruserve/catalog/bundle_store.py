"""The bundle directory: bundles by version, for restarts and for replicas to share.

    VERSION/                a bundle; VERSION-DIGEST/ is another of the same version, such as one with other labels
    .sources/DIGEST         which bundle was made from the files with this digest
    .served/NAME-VERSION    which bundle was served under the name with this digest
    .latest/DIGEST          which bundle was last served from the place with this digest
    .leases/VERSION         until when sessions may need that version, as the file's time of modification

Everything appears by one rename, so no reader sees half of it, and any number of servers may write at once.
"""

import contextlib
import hashlib
import logging
import os
import re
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

from gruserve.bundle import is_bundle
from gruserve.checkpoints.discovery import BUNDLE_DIR_MARK, digest_of, files_under
from gruserve.errors import Refusal

STAGING = ".staging"
LEASES = ".leases"
BUNDLE_NAME = r"^[0-9a-f]+(-[0-9a-f]+)?\Z"
ABANDONED_AFTER_S = 24 * 3600
LOCK_PATIENCE_S = 120

log = logging.getLogger("gruserve.engine")


class Target(msgspec.Struct, omit_defaults=True):
    format_version: Literal[1]
    bundle: Annotated[str, msgspec.Meta(pattern=BUNDLE_NAME)]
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

    @staticmethod
    def is_at(folder: Path) -> bool:
        return (folder / BUNDLE_DIR_MARK).is_dir()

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

    def lease(self, version: str, seconds: float) -> None:
        """Never shortens one."""
        until = time.time() + seconds
        if self._leased_until(version) < until:
            (self.root / LEASES).mkdir(exist_ok=True)
            with self.staging() as draft:
                draft.touch()
                os.utime(draft, (until, until))
                draft.replace(self.root / LEASES / version)

    def prune(self, grace_s: float, is_dry: bool) -> Iterator[tuple[str, str]]:
        """Each bundle's name, and why it stays, or "". One that has never had a lease gets one of `grace_s`."""
        for folder in sorted(self.root.iterdir()):
            if not (is_bundle(folder) and re.fullmatch(BUNDLE_NAME, folder.name)):
                continue
            version = folder.name.partition("-")[0]
            if not (self._leased_until(version) or is_dry):
                self.lease(version, grace_s)
            until = self._leased_until(version) or time.time() + grace_s
            if folder in [Pointer(self, file).follow() for file in self.root.glob(".latest/*")]:
                yield folder.name, "a model is served from it"
            elif until > time.time():
                yield (
                    folder.name,
                    f"sessions may need it until {time.strftime('%Y-%m-%d %H:%M', time.localtime(until))}",
                )
            else:
                if not is_dry:
                    with self.staging() as gone:
                        folder.rename(gone)
                yield folder.name, ""
        for file in (*self.root.glob(".sources/*"), *self.root.glob(f"{BUNDLE_DIR_MARK}/*")) if not is_dry else ():
            if Pointer(self, file).follow() is None:
                file.unlink(missing_ok=True)

    def _leased_until(self, version: str) -> float:
        try:
            return (self.root / LEASES / version).stat().st_mtime
        except FileNotFoundError:
            return 0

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
