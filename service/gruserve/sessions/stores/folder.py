"""Sessions in memory, with a copy in SQLite that outlives the process.

Steps reach the file at the next sweep. Everything else is written before it is answered, since no step number
would show its loss. While writing fails, steps are refused.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Container, Sequence
from contextlib import ExitStack
from pathlib import Path

import filelock

from gruserve.errors import GruserveError, Refusal, StoreUnavailable
from gruserve.sessions import record
from gruserve.sessions.record import Session
from gruserve.sessions.stores.base import Lifetime
from gruserve.sessions.stores.memory import MemoryStore

FILE_NAME = "sessions.sqlite"
LOCK_NAME = ".lock"
FORMAT_VERSION = 1
ROWS_PER_WRITE = 512
SCHEMA = f"""
    BEGIN;
    CREATE TABLE sessions (key TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE server (running INTEGER NOT NULL);
    INSERT INTO server VALUES (0);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""

log = logging.getLogger("gruserve.sessions")


class FolderStore(MemoryStore):
    def __init__(self, lifetime: Lifetime, folder: Path) -> None:
        super().__init__(lifetime)
        self._file = folder / FILE_NAME
        self._unsaved: set[str] = set()
        self._writing = asyncio.Lock()
        self._failure = ""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with ExitStack() as held:
                # SQLite's own lock is lost as soon as any code of this process closes the file.
                held.enter_context(filelock.FileLock(folder / LOCK_NAME, timeout=1, thread_local=False))
                self._database = sqlite3.connect(self._file, timeout=1, check_same_thread=False)
                held.callback(self._database.close)
                self._restore()
                self._held = held.pop_all()
        except (OSError, sqlite3.Error, GruserveError) as error:
            if isinstance(error, filelock.Timeout) or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise Refusal(
                    f"another server is using {folder}; give each its own --state-dir, or use Redis"
                ) from None
            raise Refusal(
                f"can't keep sessions in {self._file}: {error}. Repair it, or choose another --state-dir"
            ) from None

    def require_writable(self) -> None:
        if self._failure:
            raise StoreUnavailable(self._failure)

    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Container[str]:
        self._unsaved.update(keys)
        return await super().commit(keys, sessions)

    async def create(self, key: str, old: Session | None, new: Session) -> bool:
        async with self._writing:
            self._make_room(key)
            await self._write_through(key, new)
        return True

    async def replace(self, key: str, old: Session, new: Session | None) -> bool:
        async with self._writing:
            await self._write_through(key, new)
        return True

    async def sweep(self) -> None:
        await super().sweep()
        await self._save()

    async def close(self) -> None:
        try:
            while self._unsaved:
                await self._save()
            await self._execute(("UPDATE server SET running = ?", [(0,)]))
        finally:
            self._held.close()

    def _put(self, key: str, session: Session | None) -> None:
        super()._put(key, session)
        self._unsaved.add(key)

    def _restore(self) -> None:
        database = self._database
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        found = database.execute("PRAGMA user_version").fetchone()[0]
        if found == 0:
            database.executescript(SCHEMA)
        elif found != FORMAT_VERSION:
            raise Refusal(f"it has format version {found}, but this gruserve reads {FORMAT_VERSION}")
        crashed = database.execute("SELECT count(*) FROM server WHERE running").fetchone()[0]
        saved = [(key, record.decode(data)) for key, data in database.execute("SELECT key, record FROM sessions")]
        for key, session in sorted(saved, key=lambda item: item[1].used_at):
            session.share_names()
            session.doubtful |= bool(crashed)
            self._put(key, session)
        if not crashed:
            self._unsaved.clear()
        elif self.live:
            log.warning("the last server did not stop cleanly, so %d sessions wait for a numbered step", self.live)
        with database:
            database.execute("UPDATE server SET running = 1")

    async def _write_through(self, key: str, session: Session | None) -> None:
        await self._write([(key, session)])
        self._put(key, session)
        self._unsaved.discard(key)

    async def _save(self) -> None:
        keys = list(self._unsaved)
        for start in range(0, len(keys), ROWS_PER_WRITE):
            some = keys[start : start + ROWS_PER_WRITE]
            async with self._writing:
                self._unsaved.difference_update(some)
                try:
                    await self._write(list(zip(some, await self.load(some), strict=True)))
                except BaseException:
                    self._unsaved.update(some)
                    raise
        self._failure = ""

    async def _write(self, sessions: list[tuple[str, Session | None]]) -> None:
        kept = [(key, record.encode(session)) for key, session in sessions if session is not None]
        gone = [(key,) for key, session in sessions if session is None]
        await self._execute(
            ("INSERT OR REPLACE INTO sessions VALUES (?, ?)", kept), ("DELETE FROM sessions WHERE key = ?", gone)
        )

    async def _execute(self, *statements: tuple[str, Sequence[tuple[object, ...]]]) -> None:
        def write() -> None:
            with self._database:
                for statement, rows in statements:
                    self._database.executemany(statement, rows)

        try:
            await asyncio.to_thread(write)
        except sqlite3.Error as error:
            self.count_error()
            self._failure = f"sessions can't be written to the state folder ({error}); try again"
            raise StoreUnavailable(self._failure) from error
