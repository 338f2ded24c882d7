"""The models that are served, by name, and the old versions that sessions still need."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from gruserve.catalog.bundle_store import BundleStore
from gruserve.catalog.converter import Converter
from gruserve.catalog.loader import Loader
from gruserve.catalog.sources import Scan, Source, check_paths, scan
from gruserve.checkpoints.discovery import is_number
from gruserve.engine.cpus import allowed_cpus
from gruserve.engine.device import CPU, Device
from gruserve.engine.memory import give_back
from gruserve.engine.model import Model
from gruserve.errors import Refusal, UnknownModel, VersionMismatch

LINGER_S = 5.0
LEASE_EVERY_S = 60.0
FIRST_RETRY_S = 60.0
MAX_CONVERSIONS = 4
MAX_NAMES_SHOWN = 20
# Looking at a large folder holds the interpreter, so it is done the less often the longer it takes.
WATCH_SHARE_OF_A_CPU = 0.02
MAX_WATCH_INTERVAL_S = 10.0

log = logging.getLogger("gruserve.engine")


@dataclass(frozen=True)
class Attempt:
    """The last try at a name's files. A failure is tried again ever more rarely: its cause may lie outside them.

    number: that of the folder which is being served, if the model has numbered ones.
    """

    source: Source
    number: int | None
    problem: str | None = None
    at_s: float = 0.0
    wait_s: float = 0.0

    def stands_for(self, source: Source, now_s: float) -> bool:
        return self.source == source and (self.problem is None or now_s < self.at_s + self.wait_s)


@dataclass
class OldVersion:
    model: Model
    wanted_at_s: float


class Catalog:
    """Lookups take no lock: a table is replaced whole, never changed."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        bundle_dir: Path | None = None,
        device: Device = CPU,
        workers: int = 1,
        allow_code: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._paths = [path.absolute() for path in paths]
        self._clock = clock
        self._cpus = max(1, allowed_cpus() // workers)
        self._converter = Converter(allow_code)
        self._bundles = BundleStore(bundle_dir)
        self._loader = Loader(self._bundles, self._converter, device, self._cpus)
        # What each numbered folder that has been loaded gave. That is kept for its sessions when the folder goes.
        self._numbered: dict[tuple[str, int], tuple[Source | None, str]] = {}
        self._leased_at_s: dict[str, float] = {}
        self._current: dict[str, Model] = {}
        self._old: dict[tuple[str, str], OldVersion] = {}
        self._attempts: dict[str, Attempt] = {}
        self._seen = Scan({}, {})
        self._tables_lock = threading.Lock()
        self._fetch_lock = threading.Lock()
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None
        self._has_unloaded = False

    def load(self, *, fall_back: bool = False) -> None:
        """fall_back: whether files that are broken by now get the version that was last served from them."""
        self._seen = self._scan()
        named = check_paths(self._paths, self._seen)
        self._take(list(self._seen.sources.values()))
        problems = self.problems()
        for name in problems if fall_back else ():
            if (model := self._loader.load_last_good(self._seen.sources[name])) is not None:
                self._serve(model)
        unserved = [name for name in problems if name not in self._current]
        if fatal := [problems[name] for name in unserved if name in named or not self._current]:
            raise Refusal("\n".join(fatal))
        for name, problem in problems.items():
            self._log_problem(name, problem)
        if not self._current:
            log.warning("no checkpoint or bundle is in %s yet", ", ".join(map(str, self._paths)))
        give_back()

    def refresh(self) -> None:
        """Acts on what has looked the same twice in a row, so that a file is not read in the middle of a copy."""
        known_problems = self.problems()
        before, self._seen = self._seen, self._scan()
        for name in self._attempts.keys() - before.names - self._seen.names:
            self._withdraw(name)
        self._forget_changed_numbers()
        now_s = self._clock()
        self._take(
            [
                source
                for name, source in self._seen.sources.items()
                if before.sources.get(name) == source
                and not (name in self._attempts and self._attempts[name].stands_for(source, now_s))
            ]
        )
        for name, problem in self.problems().items() - known_problems.items():
            self._log_problem(name, problem)

    def watch(self, interval_s: float = 1.0) -> None:
        self._watcher = threading.Thread(target=self._watch, args=[interval_s], name="watcher", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._closed.set()
        self._converter.close()
        if self._watcher:
            self._watcher.join(LINGER_S)

    def current(self, name: str | None) -> Model:
        current = self._current
        if name is None:
            defaults = [model for model in current.values() if len(current) == 1 or model.manifest.processing.default]
            if len(defaults) == 1:
                return defaults[0]
        if name in current:
            return current[name]
        if name is not None and (problem := self.problems().get(name)):
            raise UnknownModel(f"model {name!r} is not served: {problem}")
        names = sorted(current)
        served = ", ".join(map(repr, names[:MAX_NAMES_SHOWN])) + (", ..." if len(names) > MAX_NAMES_SHOWN else "")
        asked = 'the request names no "model"' if name is None else f"there is no model {name[:200]!r}"
        raise UnknownModel(f"{asked}; choose one of {served}" if names else f"{asked}, and none is served yet")

    def loaded(self, name: str, version: str) -> Model | None:
        model = self._current.get(name)
        if model is not None and model.version == version:
            return model
        old = self._old.get((name, version))
        if old is None:
            return None
        old.wanted_at_s = self._clock()
        return old.model

    def fetch(self, name: str, version: str) -> Model:
        """Blocks while it loads a version that was once served under this name, here or by a replica."""
        with self._fetch_lock:
            model = self.loaded(name, version)
            if model is None:
                model = self._keep_as_old(self._loader.load_version(name, version))
            return model

    def numbers(self, name: str) -> list[int]:
        """Those of its folders that can be asked for: up to the one that is current."""
        attempt = self._attempts.get(name)
        if attempt is None or attempt.number is None:
            return []
        return [number for number, _ in attempt.source.numbered if number <= attempt.number] or [attempt.number]

    def number_of(self, name: str, version: str) -> str | None:
        found = [number for (own, number), (_, digest) in self._numbered.items() if (own, digest) == (name, version)]
        present = [number for number in self.numbers(name) if number in found] if len(found) > 1 else found
        return str(max(present or found)) if found else None

    def version_of(self, name: str, number: str) -> str | None:
        return self._numbered.get((name, int(number) if is_number(number) else -1), (None, None))[1]

    def loaded_number(self, name: str, number: int) -> Model | None:
        source, version = self._numbered.get((name, number), (None, ""))
        return self.loaded(name, version) if source else None

    def fetch_number(self, name: str, number: int) -> Model:
        """Blocks while it loads an older folder, which may have to be converted first."""
        with self._fetch_lock:
            if model := self.loaded_number(name, number):
                return model
            try:
                model = self._loader.load(source := self._attempts[name].source.version(number), None, is_latest=False)
            except (Refusal, KeyError) as error:
                raise VersionMismatch(f"version {number} of model {name!r} can't be served: {error}") from error
            with self._tables_lock:
                self._numbered = self._numbered | {(name, number): (source, model.version)}
            return self.loaded(name, model.version) or self._keep_as_old(model)

    def leases_due(self, also: Set[str]) -> list[str]:
        """Of these versions and those that are loaded."""
        versions = {model.version for model in self._current.values()} | {version for _, version in self._old} | also
        return [each for each in versions if self._clock() - self._leased_at_s.get(each, -math.inf) > LEASE_EVERY_S]

    def extend_leases(self, versions: Sequence[str], seconds: float) -> None:
        """So that `gruserve prune` leaves their bundles for so long after their last use."""
        for version in versions:
            self._leased_at_s[version] = self._clock()
            with suppress(OSError):
                self._bundles.lease(version, seconds + 2 * LEASE_EVERY_S)

    def models(self) -> list[Model]:
        return sorted(self._current.values(), key=lambda model: model.name)

    def old_versions(self, name: str) -> list[str]:
        return [version for old_name, version in self._old if old_name == name]

    def problems(self) -> dict[str, str]:
        """For each name whose newest files are not served, the reason."""
        failures = {name: attempt.problem for name, attempt in self._attempts.items() if attempt.problem}
        return failures | self._seen.problems

    def unload_unused(self, in_use: Callable[[Model], bool]) -> list[Model]:
        now_s = self._clock()
        unused = {
            key: old.model
            for key, old in self._old.items()
            if now_s - old.wanted_at_s >= LINGER_S and not in_use(old.model)
        }
        if unused:
            with self._tables_lock:
                self._old = {key: old for key, old in self._old.items() if key not in unused}
            self._has_unloaded = True
        for model in unused.values():
            log.info("unloaded version %s of model %r", model.version, model.name, extra=_about(model))
        return list(unused.values())

    def _scan(self) -> Scan:
        return scan(self._paths, {name: self._attempts[name].source for name in self._current})

    def _take(self, sources: list[Source]) -> None:
        if sources:
            with ThreadPoolExecutor(min(self._cpus, MAX_CONVERSIONS), "loader") as pool:
                try:
                    list(pool.map(self._try, sources))
                except KeyboardInterrupt:
                    self.close()
                    raise

    def _keep_as_old(self, model: Model) -> Model:
        with self._tables_lock:
            self._old = self._old | {(model.name, model.version): OldVersion(model, self._clock())}
        log.info("loaded version %s of model %r for those who need it", model.version, model.name, extra=_about(model))
        return model

    def _forget_changed_numbers(self) -> None:
        for (name, number), (source, version) in self._numbered.items():
            attempt = self._attempts.get(name)
            if source and not (attempt and attempt.number == number) and source.version(number) != source:
                with self._tables_lock:
                    self._numbered = self._numbered | {(name, number): (None, version)}

    def _try(self, source: Source) -> None:
        """If the highest number fails, the next one that loads is served, as it would be after a restart."""
        last, problem = self._attempts.get(source.name), None
        number = last.number if last and source.numbered else None
        for each in chain([source], (source.version(lower) for lower, _ in source.numbered[-2::-1])):
            try:
                model = self._loader.load(each, self._current.get(source.name))
            except Exception as error:  # Whatever one model does, the others go on.
                problem = problem or (
                    str(error) if isinstance(error, Refusal) else f"loading {each.path} failed: {error!r}"
                )
                if self._closed.is_set() or each.number == number:
                    break
                continue
            self._serve(model)
            if (number := each.number) is not None:
                with self._tables_lock:
                    self._numbered = self._numbered | {(source.name, number): (each, model.version)}
            break
        wait_s = 2 * last.wait_s if last and last.source == source and last.problem else FIRST_RETRY_S
        with self._tables_lock:
            self._attempts = self._attempts | {source.name: Attempt(source, number, problem, self._clock(), wait_s)}

    def _serve(self, model: Model) -> None:
        if self._current.get(model.name) is model:
            return
        with self._tables_lock:
            self._hold_as_old(model.name)
            self._current = self._current | {model.name: model}
            self._old = {key: old for key, old in self._old.items() if key != (model.name, model.version)}
        log.info("serving model %r, version %s, on %s", model.name, model.version, model.device, extra=_about(model))
        for warning in model.manifest.warnings:
            log.warning("model %r: %s", model.name, warning, extra=_about(model))

    def _withdraw(self, name: str) -> None:
        self._loader.forget(self._attempts[name].source)
        with self._tables_lock:
            self._hold_as_old(name)
            self._current = {other: model for other, model in self._current.items() if other != name}
            self._attempts = {other: attempt for other, attempt in self._attempts.items() if other != name}
        log.info("model %r was removed", name, extra={"model": name})

    def _hold_as_old(self, name: str) -> None:
        if model := self._current.get(name):
            self._old = self._old | {(name, model.version): OldVersion(model, self._clock())}

    def _log_problem(self, name: str, problem: str) -> None:
        if not self._closed.is_set():
            outcome = f"stays at version {model.version}" if (model := self._current.get(name)) else "is not served"
            log.error("model %r %s: %s", name, outcome, problem, extra={"model": name})

    def _watch(self, interval_s: float) -> None:
        spent_s = 0.0
        while not self._closed.wait(max(interval_s, min(spent_s / WATCH_SHARE_OF_A_CPU, MAX_WATCH_INTERVAL_S))):
            if self._has_unloaded:
                self._has_unloaded = False
                give_back()
            start_s = time.thread_time()
            try:
                self.refresh()
            except Exception:
                log.exception("looking for changed models failed, and will be tried again")
            spent_s = time.thread_time() - start_s


def _about(model: Model) -> dict[str, str]:
    return {"model": model.name, "version": model.version}
