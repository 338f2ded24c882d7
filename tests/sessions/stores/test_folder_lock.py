import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gruserve.errors import Refusal
from gruserve.sessions.stores.folder import FILE_NAME
from tests.support.bundles import write_bundle
from tests.support.servers import serving


def test_a_second_server_exits_although_the_first_has_opened_and_closed_every_file(tmp_path):
    data = write_bundle(tmp_path / "data" / "gru").parent
    with serving(data, state_dir=data / "state"):
        for file in (data / "state").iterdir():
            file.read_bytes()
        flags = ["--state-dir", data / "state", "--bundle-dir", tmp_path / "bundles", "--port", "0", "--device", "cpu"]
        command = [sys.executable, "-m", "gruserve", "serve", data, *flags]
        second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 2
    assert "another server is using" in second.stderr


def test_a_server_that_locks_only_the_database_is_noticed(zoo, tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.execute("BEGIN EXCLUSIVE")
        with pytest.raises(Refusal, match="another server"), serving(zoo / "gru", state_dir=tmp_path):
            pass
    with serving(zoo / "gru", state_dir=tmp_path) as server:
        server.session()
