import gzip
import zlib

import pytest

from tests.support.servers import assert_close, serving, to_json
from tests.support.zoo import frames, gru

X = frames(1, 4)[0]
BODY = to_json({"model": "gru", "inputs": [X]}).encode()
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(("encoding", "pack"), [("GZip", gzip.compress), ("deflate", zlib.compress), ("utf8", bytes)])
def test_every_route_takes_a_compressed_body(server, encoding, pack):
    def call(path, body, method="POST", size=0):
        reply = server.call(method, path, pack(to_json(body).encode().ljust(size)), {"Content-Encoding": encoding})
        assert reply.status < 300, reply.body
        return reply.body

    assert_close(call("/predict", {"model": "gru", "inputs": [X]}, size=2**20)["outputs"]["y"], [gru(X)])
    assert_close(call("/v1/models/gru:predict", {"instances": [X]})["predictions"], [gru(X)])
    session = "/sessions/" + call("/sessions", {"model": "gru"})["id"]
    call(session + "/steps", {"inputs": X[:2]})
    fork = "/sessions/" + call(session + "/fork", {})["id"]
    call(fork + "/reset", {})
    call(fork + "/state", server.ok("GET", session + "/state"), "PUT")
    assert_close(call(fork + "/steps", {"inputs": X[2:]})["outputs"]["y"], gru(X)[2:])
    assert server.post(fork + "/reset", None, {"Content-Encoding": encoding}).status == 200


@pytest.mark.parametrize(
    ("encoding", "body", "said"),
    [
        ("br", BODY, "Content-Encoding is 'br'; use gzip"),
        ("gzip, br", BODY, "Content-Encoding is 'gzip, br'"),
        ("gzip", BODY, "not valid gzip"),
        ("gzip", gzip.compress(BODY)[:-4], "one whole gzip stream"),
        ("gzip", gzip.compress(BODY.ljust(2**20)) + b"more", "one whole gzip stream"),
    ],
    ids=["unknown", "twice", "plain", "cut", "more"],
)
def test_a_body_that_cannot_be_inflated_is_told_why(server, encoding, body, said):
    reply = server.post("/predict", body, {"Content-Encoding": encoding})
    assert reply.problem == (422, "bad_input")
    assert said in reply.body["detail"]


def test_the_size_limit_holds_for_what_comes_out(zoo):
    with serving(zoo / "gru", max_body_bytes=2000) as server:
        assert [server.post("/predict", gzip.compress(BODY.ljust(n)), GZIP).status for n in (2000, 2001)] == [200, 413]
