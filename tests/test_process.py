import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gruserve.errors import StepConflict
from gruserve.process import Child, ChildFailed, OutOfTime
from tests.support.servers import eventually

START_A_GRANDCHILD = "(child := __import__('gruserve.process').process.Child()).call(__import__('os').getpid)"


@pytest.fixture
def child():
    with Child() as child:
        yield child


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_results_and_errors_cross_and_the_child_goes_on(child):
    with pytest.raises(StepConflict, match="late") as conflict:
        child.call(exec, "from gruserve.errors import StepConflict; raise StepConflict('late', expected=4)")
    assert conflict.value.details == {"expected": 4}
    with pytest.raises(ChildFailed, match="ZeroDivisionError") as failure:
        child.call(divmod, 1, 0)
    assert failure.value.kind == "ZeroDivisionError"
    assert child.call(bytes.upper, payload=[b"ab", b"", b"c" * 2**20]) == b"AB" + b"C" * 2**20


def test_a_function_may_read_and_print(child):
    child.call(exec, "import os; os.write(1, bytes(2**18)); os.write(2, bytes(2**18))")
    assert child.call(os.read, 0, 100) == b""


def test_a_crash_is_told_with_its_last_words(child):
    with pytest.raises(ChildFailed, match=r"ended with status 1 \(no more\)"):
        child.call(sys.exit, "no more")
    assert not child.is_running
    with pytest.raises(ChildFailed):
        child.call(os.getpid)


def test_the_limit_on_cpu_time_does_not_count_waiting(child):
    within_limits = "import time, gruserve.process as p\nwith p.limited(0.2, 2**32):\n    "
    child.call(exec, within_limits + "time.sleep(0.5)")
    with pytest.raises(OutOfTime):
        child.call(exec, within_limits + "while True: pass")


def test_the_timeout_ends_even_a_call_that_holds_the_interpreter(child):
    with pytest.raises(OutOfTime):
        child.call(sum, range(10**18), timeout_s=0.5)


def test_closing_ends_all_that_it_started_and_removes_its_temporary_files(child):
    grandchild, file = child.call(eval, START_A_GRANDCHILD), Path(child.call(tempfile.mkstemp)[1])
    assert file.exists()
    child.close()
    assert not file.exists()
    eventually(lambda: has_ended(grandchild))


def test_a_busy_child_ends_with_its_parent(tmp_path):
    script = (
        "import os; from gruserve.process import Child; child = Child(); print(child.call(os.getpid), flush=True); "
        "child.call(exec, 'import os, time; os.kill(os.getppid(), 9); time.sleep(600)')"
    )
    parent = subprocess.run([sys.executable, "-c", script], capture_output=True, env=os.environ | {"TMPDIR": tmp_path})
    assert parent.returncode == -signal.SIGKILL
    eventually(lambda: has_ended(int(parent.stdout)))


def test_it_inherits_no_socket_and_no_setting(monkeypatch):
    monkeypatch.setenv("GRUSERVE_API_KEYS", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.set_inheritable(True)
        with Child({"GIVEN": "yes"}) as child:
            assert psutil.Process(child.call(os.getpid)).net_connections() == []
            assert [child.call(os.getenv, name) for name in ("GRUSERVE_API_KEYS", "GIVEN")] == [None, "yes"]


def test_it_imports_what_we_can_except_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "wanted.py").touch()
    (tmp_path / "beside.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path, str(tmp_path / "added")])
    with Child() as child:
        child.call(exec, "import wanted")
        with pytest.raises(ChildFailed, match="No module named 'beside'"):
            child.call(exec, "import beside")
