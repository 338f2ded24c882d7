"""Tries a store before the server starts, to tell a wrong setting from an outage."""

import asyncio
import logging
import re
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hiredis import ReplyError
from redis.exceptions import AuthenticationError, InvalidResponse, ResponseError

from gruserve.errors import Refusal
from gruserve.sessions.stores.redis.link import Failed
from gruserve.sessions.stores.redis.node import Node, packed
from gruserve.sessions.stores.redis.store import RedisStore
from gruserve.sessions.stores.redis.topology import FAILURES

_PASSING = re.compile(
    r"LOADING|BUSY|MASTERDOWN|CLUSTERDOWN|TRYAGAIN|READONLY|OOM|NOREPLICAS|MISCONF|UNBLOCKED|max number of clients"
    r"|replica instances"
)
_WAYS_OUT = {
    r"^(MOVED|ASK) ": "it is a cluster; give --store redis+cluster://HOST:PORT",
    r"(?i)cluster (mode is not enabled|support disabled)": "it is no cluster; give --store redis://HOST:PORT",
    r"No such master": "check the name of the service",
    r"(?i)NOPERM|permission|ACL|can't run this command": "docs/deploy.md lists the permissions that are needed",
    r"(?i)auth|password|WRONGPASS": "check the user and the password; for sentinels, ?sentinel_password=...",
    r"SSL|certificate": "check the certificate, and ?ssl_ca_certs=FILE",
}

log = logging.getLogger("gruserve.sessions")


def check_store(store: RedisStore) -> None:
    """Uses the store up. In a thread, since the caller's may have an event loop running."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _check(store)).result()


async def _check(store: RedisStore) -> None:
    try:
        for failure in await store.try_every_command():
            if cause := next(filter(_is_lasting, _causes(failure)), None):
                way_out = next((text for found, text in _WAYS_OUT.items() if re.search(found, str(cause))), "check it")
                raise Refusal(f"--store can't be used ({cause!s:.300}); {way_out}")
        await asyncio.gather(*map(_warn_of_eviction, store.topology.nodes))
    finally:
        await store.close()


def _causes(failure: Failed) -> Iterator[BaseException]:
    cause: BaseException | None = failure.cause
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__


def _is_lasting(cause: BaseException) -> bool:
    if isinstance(cause, ReplyError) or type(cause) is ResponseError or type(cause).__name__ == "NoPermissionError":
        return not _PASSING.search(str(cause))
    is_of_tls = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLWantReadError)
    is_no_cluster = "mode is not enabled" in str(cause)
    return is_of_tls or is_no_cluster or isinstance(cause, AuthenticationError | InvalidResponse)


async def _warn_of_eviction(node: Node) -> None:
    with suppress(*FAILURES):
        [info] = await node.exchange(packed(b"INFO", b"memory"), 1, repeatable=True)
        found = dict(re.findall(r"(maxmemory\w*):(\S+)", info.decode() if isinstance(info, bytes) else ""))
        if found.get("maxmemory", "0") != "0" and (policy := found.get("maxmemory_policy")) != "noeviction":
            log.warning(
                "the store's maxmemory-policy is %s, so it drops live sessions when full; set noeviction", policy
            )
