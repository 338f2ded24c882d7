"""Sessions in memory, with a copy in SQLite that outlives the process.

Steps reach the file at the next sweep. Everything else is written before it is answered, since no step number
would show its loss. While writing fails, steps are refused.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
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
ROWS_PER_WRITE = 4096
BYTES_PER_WRITE = 2**23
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
        self._unsaved: dict[str, None] = {}
        # The keys of the file, in the order of their rows.
        self._rows: dict[str, None] = {}
        self._writing = asyncio.Lock()
        self._failure = ""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with ExitStack() as held:
                # SQLite's own lock is lost as soon as any code of this process closes the file.
                held.enter_context(filelock.FileLock(folder / LOCK_NAME, timeout=1, thread_local=False))
                self._database = sqlite3.connect(self._file, timeout=1, check_same_thread=False, cached_statements=4)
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

    async def commit(self, keys: Sequence[str], sessions: Sequence[Session]) -> Mapping[str, GruserveError | None]:
        self._unsaved.update(dict.fromkeys(keys))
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
            await self._execute(("UPDATE server SET running = 0", []))
        finally:
            self._held.close()

    def _put(self, key: str, session: Session | None) -> None:
        super()._put(key, session)
        self._unsaved[key] = self._rows[key] = None

    def _restore(self) -> None:
        database = self._database
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        database.executescript("PRAGMA cache_size = -65536; PRAGMA wal_autocheckpoint = 16384;")
        found = database.execute("PRAGMA user_version").fetchone()[0]
        if found == 0:
            database.executescript(SCHEMA)
        elif found != FORMAT_VERSION:
            raise Refusal(f"it has format version {found}, but this gruserve reads {FORMAT_VERSION}")
        crashed = database.execute("SELECT count(*) FROM server WHERE running").fetchone()[0]
        saved = [(key, record.decode(data)) for key, data in database.execute("SELECT key, record FROM sessions")]
        self._rows = {key: None for key, _ in saved}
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
        del self._unsaved[key]
        if session is None:
            del self._rows[key]

    async def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        keys, done = list(unsaved), 0
        try:
            if len(keys) > max(ROWS_PER_WRITE, len(self._rows) / 8):
                # Rows that share a page are then written together, so a backlog costs the same for each at any size.
                rows = list(self._rows)
                keys = await asyncio.to_thread(lambda: [key for key in rows if key in unsaved])
            while done < len(keys):
                async with self._writing:
                    some = keys[done : done + ROWS_PER_WRITE]
                    sessions = await self.load(some)
                    done += (count := await self._write(zip(some, sessions, strict=True)))
                    for key, session in zip(some[:count], sessions, strict=False):
                        if session is None and key not in self._unsaved:
                            self._rows.pop(key, None)
        finally:
            self._unsaved.update(dict.fromkeys(keys[done:]))
        self._failure = ""

    async def _write(self, sessions: Iterable[tuple[str, Session | None]]) -> int:
        """Gives how many it took. All go into one statement: after each, the thread has to wait for the interpreter."""
        kept, gone, size = list[object](), list[object](), 0
        for key, session in sessions:
            if session is None:
                gone.append(key)
                continue
            kept += key, (data := record.encode(session))
            if (size := size + len(data)) > BYTES_PER_WRITE:
                break
        rows, marks = ",".join(["(?,?)"] * (len(kept) // 2)), ",".join("?" * len(gone))
        save = f"INSERT INTO sessions VALUES {rows} ON CONFLICT (key) DO UPDATE SET record = excluded.record"
        await self._execute(
            *[(save, kept)] * bool(kept), *[(f"DELETE FROM sessions WHERE key IN ({marks})", gone)] * bool(gone)
        )
        return len(kept) // 2 + len(gone)

    async def _execute(self, *statements: tuple[str, Sequence[object]]) -> None:
        def write() -> None:
            with self._database:
                for statement, values in statements:
                    self._database.execute(statement, values)

        try:
            await asyncio.to_thread(write)
        except sqlite3.Error as error:
            self.count_error()
            self._failure = f"sessions can't be written to the state folder ({error}); try again"
            raise StoreUnavailable(self._failure) from error
