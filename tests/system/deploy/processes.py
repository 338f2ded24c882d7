"""The stack's programs as plain processes on loopback addresses, which can be stopped and started again."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
import redis
import yaml

from tests.support.paths import ROOT
from tests.support.servers import PATIENCE_S, Client, eventually, free_port

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (DEPLOY / "compose.yaml").read_text()))["services"]


def program(*names):
    """The first of them that is installed."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[-1]} is not installed")


class Process:
    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = [str(word) for word in command], log, env or {}
        self.process = None

    def __enter__(self):
        self.launch()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def launch(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GRUSERVE_")}
        with self.log.open("ab") as file:
            self._log_start = file.tell()
            self.process = subprocess.Popen(self.command, stdout=file, stderr=file, env=inherited | self.env)

    def wait(self):
        def ready():
            assert self.process.poll() is None, self.printed()
            with suppress(OSError, redis.RedisError):
                return self.is_ready()

        eventually(ready)

    def start(self):
        self.launch()
        self.wait()

    def stop(self, how):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_S)

    def printed(self):
        """Since its last start."""
        return self.log.read_bytes()[self._log_start :].decode()


class Store(Process):
    """With the options of compose.yaml. Its address is not 127.0.0.1, where a client could take its port meanwhile."""

    def __init__(self, folder, *options):
        self.host, self.port = "127.0.0.9", free_port()
        self.url = f"redis://{self.host}:{self.port}/0"
        place = ["--bind", self.host, "--port", self.port, "--dir", folder]
        server = program("valkey-server", "redis-server")
        super().__init__([server, *SERVICES["store"]["command"][1:], *place, *options], folder / "store.log")

    def is_ready(self):
        with redis.Redis(self.host, self.port, retry=None) as client:
            return client.ping() and not client.info("persistence")["loading"]


class Replica(Process):
    """Set up by variables, as in a container. It serves `folder`/models."""

    def __init__(self, folder, name, store, host="127.0.0.1", port=0, **settings):
        self.host, self.port = host, port
        settings |= {"paths": folder / "models", "bundle_dir": folder / "bundles", "store": store.url}
        settings |= {"host": host, "port": port, "device": "cpu"}
        variables = {f"GRUSERVE_{setting.upper()}": str(value) for setting, value in settings.items()}
        super().__init__([sys.executable, "-m", "gruserve", "serve"], folder / f"{name}.log", variables)

    def is_ready(self):
        for line in self.printed().splitlines():
            if '"url"' in line:
                self.port = int(json.loads(line)["url"].rpartition(":")[2])
                socket.create_connection((self.host, self.port)).close()
                return True
        return False


class Haproxy(Process):
    """With the configuration that compose.yaml mounts."""

    def __init__(self, folder, nameserver, replica_port, replica_grpc_port=1):
        self.port, self.grpc_port = free_port(), free_port()
        config = DEPLOY / SERVICES["proxy"]["volumes"][0].partition(":")[0]
        variables = {
            "PROXY_LISTEN": f"127.0.0.1:{self.port}",
            "PROXY_REPLICAS": f"gruserve:{replica_port}",
            "PROXY_GRPC_LISTEN": f"127.0.0.1:{self.grpc_port}",
            "PROXY_GRPC_REPLICAS": f"gruserve:{replica_grpc_port}",
            "PROXY_NAMESERVER": nameserver.address,
        }
        super().__init__([program("haproxy"), "-db", "-f", config], folder / "proxy.log", variables)

    def is_ready(self):
        return Client(self.port).call("GET", "/health/ready").status == 200
