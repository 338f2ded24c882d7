"""Takes one source to a loaded model: from the bundle store if its files were seen before, else through conversion."""

import logging
import re
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from gruserve.catalog.bundle_store import BundleStore
from gruserve.catalog.converter import Converter
from gruserve.catalog.sources import Source
from gruserve.checkpoints.discovery import digest_of
from gruserve.engine.device import Device
from gruserve.engine.model import Model, load_model
from gruserve.errors import Refusal, VersionMismatch
from gruserve.processing.model_toml import ModelToml, read_model_toml

log = logging.getLogger("gruserve.engine")


class Loader:
    def __init__(self, bundles: BundleStore, converter: Converter, device: Device, cpus: int) -> None:
        self._bundles = bundles
        self._converter = converter
        self._open: Callable[[str, Path], Model] = lambda name, folder: load_model(name, folder, device, cpus)
        self._had_model_toml: dict[str, bool] = {}

    def load(self, source: Source, serving: Model | None, is_latest: bool = True) -> Model:
        """Gives back `serving` itself if the files' content is still what that was made from."""
        try:
            return self._load_through_store(source, serving, is_latest)
        except OSError as error:
            if not source.is_bundle:
                raise Refusal(
                    f"{source.path} can't be converted ({error}); check that it can be read, "
                    "and that --bundle-dir can be written and has room"
                ) from error
            model = self._open(source.name, source.path)
            log.warning(
                "%s is served in place, and won't outlast its replacement and a restart: %s", source.path, error
            )
            return model

    def load_version(self, name: str, version: str) -> Model:
        folder = self._bundles.served_as(name, version).follow() if re.fullmatch("[0-9a-f]{16,64}", version) else None
        missing = f"version {version[:80]!r} of model {name!r} is not to be had"
        if folder is None:
            raise VersionMismatch(f"{missing}; use the current one, or give all replicas the same --bundle-dir")
        try:
            model = self._open(name, folder)
            if model.version != version:
                raise Refusal(f"{folder} holds version {model.version}")
        except Refusal as error:
            log.error("%s: %s", missing, error, extra={"model": name, "version": version})
            raise VersionMismatch(f"{missing}, since its bundle is damaged; use the current one") from error
        return model

    def load_last_good(self, source: Source) -> Model | None:
        """What an earlier server, or a replica, last made of the files in this place."""
        folder = self._bundles.latest(self._place(source)).follow()
        try:
            return None if folder is None else self._open(source.name, folder)
        except Refusal:
            return None

    def forget(self, source: Source) -> None:
        """Its files have been removed."""
        with suppress(OSError):
            self._bundles.latest(self._place(source)).file.unlink()

    def _place(self, source: Source) -> str:
        """What only --allow-code could convert is not served without it."""
        return "\0".join([source.name, str(source.root), *["--allow-code"] * self._converter.allow_code])

    def _load_through_store(self, source: Source, serving: Model | None, is_latest: bool) -> Model:
        has_model_toml = not source.is_bundle and self._check_model_toml(source)
        base, salt = (source.path, "") if source.is_bundle else (source.path.parent, self._converter.identity)
        digest = digest_of(source.files, base, salt)
        with nullcontext() if source.is_bundle else self._bundles.conversion_lock(digest):
            model = self._stored(source, digest, serving) or self._make(source, digest)
        if serving and serving.version == model.version and serving.signature != model.signature:
            raise Refusal(
                f"{source.path} has the version that is being served, but other inputs, outputs or state, "
                "which its sessions could not follow; serve it under another name, or restart"
            )
        self._bundles.served_as(source.name, model.version).point_to(model.folder)
        if is_latest:
            self._bundles.latest(self._place(source)).point_to(model.folder, has_model_toml)
            self._had_model_toml[self._place(source)] = has_model_toml
        return model

    def _check_model_toml(self, source: Source) -> bool:
        """Whether the checkpoint has one with settings. A failed write leaves a blank one, which is valid TOML."""
        toml = read_model_toml(source.path, allow_code=self._converter.allow_code)
        latest = self._bundles.latest(place := self._place(source)).read()
        if toml.is_blank and (self._had_model_toml.get(place) or (latest and latest.has_model_toml)):
            raise Refusal(
                f"{toml.path} has lost all its settings, as after a failed write; write it again. "
                "To do without any, delete it, or leave only format_version = 1 in it"
            )
        return not toml.is_blank and toml != ModelToml()

    def _stored(self, source: Source, digest: str, serving: Model | None) -> Model | None:
        folder = self._bundles.made_from(digest).follow()
        if folder is None:
            return None
        source.check_unchanged()
        if serving and serving.folder == folder:
            return serving
        try:
            return self._open(source.name, folder)
        except Refusal as error:
            log.warning("making the bundle of %s again: %s", source.path, error, extra={"model": source.name})
            return None

    def _make(self, source: Source, digest: str) -> Model:
        """A bundle is copied too: its sessions must outlast its being overwritten."""
        with self._bundles.staging() as staged:
            if source.is_bundle:
                for file in source.files:
                    copy = staged / file.relative_to(source.path)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
            else:
                log.info("converting %s", source.path, extra={"model": source.name})
                self._converter.convert(source.path, staged)
            source.check_unchanged()
            try:
                model = self._open(source.name, staged)
            except Refusal as error:
                raise Refusal(str(error).replace(str(staged), str(source.path))) from error
            model.folder = self._bundles.keep(staged, model.version)
        self._bundles.made_from(digest).point_to(model.folder)
        return model
