"""Reads --store. No message quotes it, since it may hold a password."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from gruserve.errors import Refusal

FORMS = {
    "": "redis://[USER:PASSWORD@]HOST:PORT[/DB]",
    "cluster": "redis+cluster://[USER:PASSWORD@]HOST:PORT[,HOST:PORT]...",
    "sentinel": "redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT].../SERVICE[/DB]",
}
SENTINEL_PORT = 26379


@dataclass(frozen=True)
class Address:
    """kind: a key of FORMS. options: those of redis-py's connections to the data."""

    kind: str
    hosts: list[tuple[str, int]]
    service: str
    options: dict[str, Any] = field(repr=False)
    sentinel_login: dict[str, str] = field(repr=False)

    def pool(self, host: str | None = None, port: int = 0) -> ConnectionPool:
        place = {} if host is None else {"host": host, "port": port}
        options: dict[str, Any] = {"protocol": 2, **self.options, **place}
        return ConnectionPool(**options)

    def client_options(self, timeout_s: float) -> dict[str, Any]:
        """For redis-py's own clients, which only ask where the data is."""
        kept = {name: value for name, value in self.options.items() if name.startswith("ssl_")}
        login = {name: self.options[name] for name in ("username", "password") if name in self.options}
        timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
        secure = {"ssl": "connection_class" in self.options, "protocol": 2}
        return kept | timeouts | secure | (self.sentinel_login if self.kind == "sentinel" else login)


def read_address(text: str) -> Address:
    scheme, _, rest = text.partition("://")
    base, _, kind = scheme.partition("+")
    # A password may hold any character, but an @ in the options is none of its.
    login, at, rest = ("", "", rest) if re.match(r"[^@?]*\?\w+=|/", rest) else rest.rpartition("@")
    login = ":".join(quote(unquote(part), safe="") for part in login.split(":", 1))
    try:
        places, path, query = re.fullmatch(r"([^/?]*)([^?]*)(.*)", rest, re.DOTALL).groups()  # type: ignore[union-attr]
        default_port = SENTINEL_PORT if kind == "sentinel" else 6379
        urls = [urlsplit(f"//{place.strip()}") for place in places.split(",")] if kind else []
        hosts = [(each.hostname or "", each.port or default_port) for each in urls]
        service, _, db = path[1:].partition("/") if kind == "sentinel" else ("", "", path[1:])
        if kind and not (all(host for host, _ in hosts) and re.fullmatch(r"\d*" if service else "0?", db)):
            raise ValueError
        if kind == "sentinel" and not service:
            raise ValueError
        options = dict[str, Any](parse_url(f"{base}://{login}{at}{f'host/{db or 0}{query}' if kind else rest}"))
        names = [name for name in ("username", "password") if f"sentinel_{name}" in options]
        sentinel_login = {name: options.pop(f"sentinel_{name}") for name in names}
        address = Address(kind, hosts, unquote(service), options, sentinel_login)
        address.pool().make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):
        raise Refusal(
            f"--store is not a usable Redis address; expected {FORMS[kind]}, with redis-py's options"
        ) from None
    return address
