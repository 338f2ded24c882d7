"""haproxy.cfg, in front of stand-ins that record what reaches them."""

import threading
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gruserve.api.guard import Guard
from gruserve.errors import ForbiddenOrigin
from gruserve.settings import Settings
from tests.support.servers import PATIENCE_S, Client, eventually, free_port
from tests.system.deploy.nameserver import Nameserver
from tests.system.deploy.processes import Haproxy

HOSTS = ["127.0.0.2", "127.0.0.3"]


class StandIn(BaseHTTPRequestHandler):
    """Has the server's own guard. It dies on /dies, after reading the request."""

    protocol_version = "HTTP/1.1"
    guard = Guard(Settings(host="0.0.0.0", api_keys=(), allowed_origins=()))

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self.path)
        if self.path == "/dies":
            self.close_connection = True
            return
        status = 503 if self.path == "/busy" else 200
        try:
            self.guard.admit({name.lower(): value for name, value in self.headers.items()})
        except ForbiddenOrigin:
            status = 403
        self.send_response(status)
        self.send_header("content-length", "0")
        self.send_header("replica", self.server.server_address[0])
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def stack(tmp_path):
    port, seen = free_port(), []
    with ExitStack() as stack:
        replicas = [stack.enter_context(ThreadingHTTPServer((host, port), StandIn)) for host in HOSTS]
        for replica in replicas:
            replica.seen = seen
            threading.Thread(target=replica.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(replica.shutdown)
        proxy = stack.enter_context(Haproxy(tmp_path, stack.enter_context(Nameserver("gruserve", HOSTS)), port))
        proxy.wait()
        client, reached = Client(proxy.port), set()
        eventually(lambda: reached.add(client.post("/").headers["replica"]) or reached >= set(HOSTS))
        yield client, replicas, seen


def test_a_request_that_reached_a_replica_is_never_sent_again(stack):
    client, _, seen = stack
    assert client.post("/dies", {}).problem == (502, "replica_unavailable")
    assert client.post("/busy", {}).status == 503
    kept = HTTPConnection("127.0.0.1", client.port, timeout=PATIENCE_S)
    for path in ["/"] * 4 + ["/dies"]:
        kept.request("POST", path, b"{}")
        with suppress(ConnectionError):
            kept.getresponse().read()
    kept.close()
    assert (seen.count("/dies"), seen.count("/busy")) == (2, 1)


def test_requests_go_round_a_replica_that_has_just_stopped_listening(stack):
    client, replicas, _ = stack
    for replica in replicas:
        assert [client.post("/", {}).status for _ in range(6)] == [200] * 6
        replica.shutdown()
        replica.server_close()
    reply = client.post("/", {})
    assert (reply.problem, reply.headers["retry-after"]) == ((503, "replica_unavailable"), "1")


def test_pages_are_told_apart_as_on_a_loopback_address(stack):
    client, _, _ = stack
    browser = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko)"}
    cases = [
        (browser | {"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        (browser | {"host": "127.0.0.1:8000"}, 200),
        (browser | {"host": "gru.example", "origin": "https://gru.example"}, 200),
        (browser | {"host": "gru.example", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "gru.example:8000"}, 200),
        (browser | {"host": "localhost:8000", "origin": "http://other.example"}, 403),
        (browser | {"host": "rebound.example:8000"}, 403),
    ]
    assert [(headers, client.call("GET", "/models", headers=headers).status) for headers, _ in cases] == cases
