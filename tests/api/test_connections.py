"""HTTP connections that go silent, or that send without waiting."""

import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gruserve.api.uvicorn.http import DirectHttp
from gruserve.api.uvicorn.websocket import DirectSocket
from tests.support.servers import PATIENCE_S, eventually, serving

HALF_SENT = [b"", b"POST /predict HTT", b"POST /predict HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"]
WHOLE = [b"GET /health/live HTTP/1.1\r\n\r\n", b"POST /predict HTTP/1.1\r\ncontent-length: 0\r\n\r\n"]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


def test_a_silent_connection_is_closed_wherever_it_stopped(zoo, monkeypatch):
    monkeypatch.setattr("gruserve.api.server.KEEP_ALIVE_S", 0.1)
    with serving(zoo / "gru") as server:
        for data in [*HALF_SENT, *WHOLE, WHOLE[0] + HALF_SENT[1]]:
            with connect(server) as connection, suppress(ConnectionError):
                connection.sendall(data)
                assert read_to_end(connection).count(b"HTTP/1.1 ") <= 1


def test_a_flood_of_pipelined_requests_is_read_only_as_it_is_answered(server, monkeypatch):
    request = b"GET /health/live HTTP/1.1\r\nx-filler: %b\r\n\r\n" % (b"x" * 20_000)
    waiting, receive = [], DirectHttp.data_received
    monkeypatch.setattr(
        DirectHttp, "data_received", lambda self, data: (waiting.append(len(self.pipeline)), receive(self, data))
    )
    with connect(server) as connection, ThreadPoolExecutor() as pool:
        replies = pool.submit(read_to_end, connection)
        connection.sendall(request * 500 + b"GET /health/live HTTP/1.1\r\nconnection: close\r\n\r\n")
        assert replies.result().count(b"200 OK") == 501
    assert max(waiting) == 0


def test_nothing_holds_on_to_a_closed_websocket(server):
    def connections():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) in (DirectHttp, DirectSocket)]

    earlier = connections()
    for _ in range(5):
        with server.socket("/stream"):
            pass
    eventually(lambda: all(each in earlier for each in connections()))
