"""The stack of compose.yaml as plain processes."""

import signal
from contextlib import ExitStack, suppress
from urllib.request import ProxyHandler, build_opener

from tests.api.grpc import test_grpc
from tests.support import bundles
from tests.support.servers import assert_close, eventually, free_port
from tests.system.deploy.nameserver import Nameserver
from tests.system.deploy.processes import Haproxy, Replica, Store
from tests.system.faults.streams import streaming

SESSIONS = 16


def has_served_every_transport(replica):
    metrics = build_opener(ProxyHandler({})).open(f"http://{replica.host}:{replica.port}/metrics").read().decode()
    served = [line for line in metrics.splitlines() if line.startswith("gruserve_requests_total") and '"200"' in line]
    return all(any(route in line for line in served) for route in ('/steps"', '}/stream"', '"/stream"'))


def test_no_step_is_lost_while_replicas_are_added_restarted_in_turn_and_killed(tmp_path):
    bundles.write_bundle(tmp_path / "models/gru")
    port, hosts = free_port(), ["127.0.0.2", "127.0.0.3"]
    with ExitStack() as stack:
        store = stack.enter_context(Store(tmp_path))
        first, second = (stack.enter_context(Replica(tmp_path, host, store, host, port)) for host in hosts)
        names = stack.enter_context(Nameserver("gruserve", hosts[:1]))
        proxy = stack.enter_context(Haproxy(tmp_path, names, port))
        for process in (store, first, second, proxy):
            process.wait()
        traffic = stack.enter_context(streaming([proxy.port], seed=0, pause_s=0.2))
        traffic.grow_to(SESSIONS)
        traffic.let_every_session_step()

        names.hosts = hosts
        traffic.until(lambda: has_served_every_transport(second), every_s=0.2)

        for replica in (first, second):
            assert replica.stop(signal.SIGTERM) == 0
            traffic.let_every_session_step()
            replica.start()
            traffic.until(lambda replica=replica: has_served_every_transport(replica), every_s=0.2)

        first.stop(signal.SIGKILL)
        names.hosts = [second.host]
        traffic.let_every_session_step()
        assert traffic.finish()["sessions equal to one long call"] == SESSIONS


def test_the_proxy_carries_a_grpc_stream(tmp_path):
    bundles.write_bundle(tmp_path / "models/gru")
    port, grpc_port, host, x = free_port(), free_port(), "127.0.0.2", bundles.frames(1, 6)
    with (
        Store(tmp_path) as store,
        Replica(tmp_path, host, store, host, port, grpc_port=grpc_port) as replica,
        Nameserver("gruserve", [host]) as names,
        Haproxy(tmp_path, names, port, grpc_port) as proxy,
    ):
        for process in (store, replica, proxy):
            process.wait()
        client = test_grpc.triton.InferenceServerClient(f"127.0.0.1:{proxy.grpc_port}")

        def is_ready():
            with suppress(test_grpc.InferenceServerException):
                return client.is_server_ready()

        eventually(is_ready)
        with test_grpc.streaming(client) as next_reply:
            for at in range(6):
                client.async_stream_infer("gru", test_grpc.tensors(x=x[:, [at]]), sequence_id=1, sequence_start=not at)
                assert_close(next_reply().as_numpy("y"), bundles.evaluate(0, x)[:, [at]])
