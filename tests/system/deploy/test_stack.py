"""The stack of compose.yaml as plain processes."""

import signal
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

from tests.support import bundles
from tests.support.servers import free_port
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
