"""What only the Redis store does: its addresses, its faults, and its nodes."""

import signal
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import hiredis
import pytest

from gruserve.api.context import check_store
from gruserve.cli import main
from gruserve.errors import Refusal
from gruserve.sessions.stores.redis.address import read_address
from gruserve.settings import Settings
from tests.support.paths import ROOT
from tests.support.servers import assert_close, eventually, free_port, serving
from tests.support.zoo import frames, gru
from tests.system.deploy.processes import Store
from tests.system.faults.groups import Cluster, ask

X = frames(1, 8)[0]


@contextmanager
def started(folder, *options):
    with Store(folder, *options) as store:
        store.wait()
        yield store


def refusal(url, **settings):
    with pytest.raises(Refusal) as caught:
        check_store(Settings(store=url, **settings))
    return str(caught.value)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as group:
        group.wait()
        yield group


@pytest.mark.parametrize("password", ["se/cret", "se@cret#?", "se%2Fcret", "7/secret"])
@pytest.mark.parametrize("form", ["redis://{}h:1/2", "rediss+cluster://{}h:1,[::1]", "redis+sentinel://{}h,i:2/name/3"])
def test_a_password_may_hold_any_character_and_is_never_shown(form, password):
    assert read_address(form.format(f"me:{password}@")).options["password"] == password.replace("%2F", "/")
    for wrong in (form.format(f":{password}@h:x"), form.format(f":{password}@") + "?nonsense=1"):
        assert "cret" not in refusal(wrong)


def test_a_lasting_error_is_refused_at_the_start_and_an_outage_is_not(tmp_path, cluster, zoo, capsys, monkeypatch):
    with started(tmp_path) as store:
        assert "no cluster" in refusal(store.url.replace("redis:", "redis+cluster:"))
        assert "DB index" in refusal(store.url + "99")
        ask(store, "ACL", "SETUSER", "reader", "on", ">pw", "~*", "+get")
        assert "permissions" in refusal(store.url.replace("//", "//reader:pw@"))
        ask(store, "CONFIG", "SET", "requirepass", "right")
        assert "password" in refusal(store.url) and "password" in refusal(store.url.replace("//", "//:wrong@"))
        monkeypatch.setattr("gruserve.api.server.configure_logs", lambda settings: None)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        assert main(["serve", str(zoo), "--port", "0", "--store", store.url]) == 2
        assert "--store can't be used" in capsys.readouterr().err
    assert "redis+cluster://" in refusal(cluster.nodes[0].url)
    for url in store.url, store.url.replace("redis:", "redis+cluster:"), "redis+sentinel://127.0.0.9:1/name":
        check_store(Settings(store=url))


def test_tls_works_with_its_certificate_and_is_refused_without(tmp_path, zoo):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    subprocess.run([*make, "-addext", "subjectAltName=IP:127.0.0.9", "-keyout", key, "-out", cert], check=True)
    with started(
        tmp_path, "--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"
    ):
        assert "certificate" in refusal(f"rediss://127.0.0.9:{port}")
        with serving(zoo / "gru", store=f"rediss://127.0.0.9:{port}?ssl_ca_certs={cert}") as server:
            assert_close(server.step(server.session(), X)["outputs"]["y"], gru(X))


def test_the_least_acl_of_the_manual_is_enough(tmp_path, zoo):
    [rule] = [line for line in (ROOT / "docs/deploy.md").read_text().splitlines() if line.startswith("ACL SETUSER")]
    with started(tmp_path) as store:
        ask(store, *rule.split())
        with serving(zoo / "gru", store=store.url.replace("//", "//gruserve:PASSWORD@"), idle_timeout=10) as server:
            server.step(kept := server.session(), X)
            server.ok("DELETE", server.session())
            for seconds in (9, 90):
                server.clock.now += seconds
                server.sweep()
            assert server.call("GET", kept).status == 410 and not server.metric("gruserve_store_errors_total")


def test_a_full_store_clears_what_has_expired_and_logs_once(tmp_path, zoo, caplog):
    with started(tmp_path) as store, serving(zoo / "gru", store=store.url, max_sessions=5) as server:
        sessions = [server.session() for _ in range(5)]
        ask(store, "CONFIG", "SET", "maxmemory", 1)
        assert {server.post(sessions[0] + "/steps", {"inputs": X}).status for _ in range(30)} == {503}
        assert [caplog.text.count(text) for text in ("is unavailable", "is back")] == [1, 0]
        server.clock.now += 3601
        server.sweep()
        assert server.metric("gruserve_expired_sessions_total") == 5 and not ask(store, "ZCARD", "gruserve:sessions")
        assert server.call("GET", sessions[0]).status == 410


def test_a_policy_that_evicts_gets_a_warning(tmp_path, caplog):
    with started(tmp_path, "--maxmemory-policy", "volatile-lru") as store:
        check_store(Settings(store=store.url))
    assert "volatile-lru" in caplog.text


def test_a_proxy_that_keeps_no_scripts_is_sent_their_text(tmp_path, zoo):
    class Forgetful(socketserver.BaseRequestHandler):
        def pass_back(self, behind):
            with suppress(OSError):
                while data := behind.recv(2**16):
                    self.request.sendall(data)

        def handle(self):
            with socket.create_connection((store.host, store.port)) as behind:
                threading.Thread(target=self.pass_back, args=[behind], daemon=True).start()
                reader = hiredis.Reader()
                while data := self.request.recv(2**16):
                    reader.feed(data)
                    while command := reader.gets():
                        command[1:2] = [b"0" * 40] if command[0] == b"EVALSHA" else command[1:2]
                        behind.sendall(hiredis.pack_command(tuple(command)))
                behind.shutdown(socket.SHUT_RDWR)

    with started(tmp_path) as store, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forgetful) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        with serving(zoo / "gru", store=f"redis://127.0.0.1:{proxy.server_address[1]}") as server:
            assert_close(server.step(server.session(), X)["outputs"]["y"], gru(X))
        proxy.shutdown()


def test_neither_a_step_nor_its_retry_is_answered_until_a_replica_has_it(tmp_path, zoo):
    (tmp_path / "replica").mkdir()
    with (
        started(tmp_path, "--repl-diskless-sync-delay", 0) as store,
        started(tmp_path / "replica", "--replicaof", store.host, store.port) as replica,
        serving(zoo / "gru", store=store.url, store_replicas=1) as server,
    ):
        eventually(lambda: ask(replica, "ROLE")[3] == "connected")
        session = server.session()
        replica.process.send_signal(signal.SIGSTOP)
        assert [server.post(session + "/steps", {"inputs": X, "step": 0}).status for _ in range(2)] == [503, 503]
        assert server.ok("GET", session)["step"] == 1
        replica.process.send_signal(signal.SIGCONT)
        assert_close(server.step(session, X, step=0)["outputs"]["y"], gru(X))


def test_a_cluster_spreads_counts_and_expires_its_sessions(cluster, zoo):
    with serving(zoo / "gru", store=cluster.url, store_replicas=1, max_sessions=60) as server:
        eventually(lambda: server.post("/sessions").status == 429)
        server.sweep()
        assert 60 <= (live := server.metric("gruserve_live_sessions")) <= 62
        primaries = cluster.of_role("master")
        sizes = [ask(node, "ZCARD", key) for node in primaries for key in ask(node, "KEYS", "gruserve:sessions*")]
        assert sum(sizes) == live and max(sizes) < 10 and all(ask(node, "DBSIZE") for node in primaries)
        server.clock.now += 10**5
        eventually(lambda: server.sweep() or not server.metric("gruserve_live_sessions"))


def test_a_shard_that_hangs_holds_up_only_its_own_sessions(cluster, zoo, monkeypatch):
    monkeypatch.setattr("gruserve.sessions.stores.redis.node.TIMEOUT_S", 600)
    with serving(zoo / "gru", store=cluster.url) as server, ThreadPoolExecutor(1) as thread:
        sessions = [server.session(id=str(number)) for number in range(12)]
        nodes = [cluster.primary_of(f"gruserve:session:-/{number}") for number in range(12)]
        # It still answers its peers, so it is not replaced.
        ask(nodes[0], "CLIENT", "PAUSE", 600_000, "WRITE")
        held_up = thread.submit(server.step, sessions[0], X)
        eventually(lambda: server.context.service.depth)
        for session, node in zip(sessions, nodes, strict=True):
            if node is not nodes[0]:
                assert_close(server.step(session, X)["outputs"]["y"], gru(X))
        assert not held_up.done()
        ask(nodes[0], "CLIENT", "UNPAUSE")
        assert_close(held_up.result()["outputs"]["y"], gru(X))
