"""HTTP and WebSocket by hand, for what no client library would send."""

import socket
import struct
from contextlib import suppress
from http.client import parse_headers

from tests.support.servers import PATIENCE_S

UPGRADE = f"upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: {'A' * 22}=="


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)


def request_of(path, body, *headers, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "host: localhost", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def read_replies(connection):
    """The status and body of each, until the server closes."""
    with connection.makefile("rb") as file, suppress(ConnectionResetError):
        while line := file.readline():
            yield int(line.split()[1]), file.read(int(parse_headers(file)["content-length"]))


def open_socket(server, path, *headers):
    connection = connect(server)
    connection.sendall(request_of(path, b"", UPGRADE, *headers, method="GET"))
    assert connection.recv(1000).startswith(b"HTTP/1.1 101")
    return connection


def frame_of(data, kind=0x82):
    """Masked with zeros."""
    size = struct.pack("!B", 0x80 | len(data)) if len(data) < 126 else struct.pack("!BQ", 0xFF, len(data))
    return bytes([kind]) + size + bytes(4) + data


def read_frames(connection):
    """The kind and data of each, until the server closes."""
    with connection.makefile("rb") as file:
        while head := file.read(2):
            size = head[1] if head[1] < 126 else int.from_bytes(file.read(2 if head[1] == 126 else 8))
            yield head[0], file.read(size)


def close_code(connection):
    [(kind, data)] = read_frames(connection)
    assert kind == 0x88
    return int.from_bytes(data[:2])
