"""The manual's commands for backing the store up and restoring it."""

import re
import subprocess

import redis

from tests.support.paths import ROOT
from tests.system.deploy.processes import Store, program


def test_a_restored_store_holds_the_backup_and_nothing_later(tmp_path):
    restore = re.search(r"store sh -ec '(.*?)'", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[1]
    backup = tmp_path / "backup.rdb"
    with Store(tmp_path) as store, redis.Redis(store.host, store.port) as client:
        store.wait()
        client.config_set("repl-diskless-sync-delay", 0)
        client.set("session", "earlier")
        address = ["-h", store.host, "-p", str(store.port)]
        subprocess.run([program("valkey-cli", "redis-cli"), *address, "--rdb", backup], check=True)
        client.set("session", "later")
    subprocess.run(["sh", "-ec", restore], input=backup.read_bytes(), cwd=tmp_path, check=True)
    for holds, takes in ((b"earlier", "after"), (b"after", "last")):
        with Store(tmp_path) as store, redis.Redis(store.host, store.port) as client:
            store.wait()
            assert client.set("session", takes, get=True) == holds
