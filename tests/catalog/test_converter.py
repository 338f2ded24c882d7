import threading
from pathlib import Path

import pytest

from gruserve.catalog.converter import Converter
from gruserve.errors import Refusal
from gruserve.process import Child
from tests.support.servers import eventually


@pytest.fixture
def converter_runs(monkeypatch):
    """Puts a line of Python in the place of the conversion, and gives the children that ran it."""
    children, call = [], Child.call

    def converter_runs(code):
        def run_code(child, *_, **options):
            children.append(child)
            return call(child, exec, code, **options)

        monkeypatch.setattr(Child, "call", run_code)
        return children

    return converter_runs


@pytest.mark.parametrize(
    ("code", "cause"), [("import os; os.kill(os.getpid(), 9)", "killed by signal 9"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_crash_of_the_conversion_is_explained(converter_runs, tmp_path, code, cause):
    converter_runs(code)
    with pytest.raises(Refusal, match=f"net.h5 .*{cause}"):
        Converter(allow_code=False).convert(Path("net.h5"), tmp_path)


def test_a_conversion_that_hangs_is_stopped(converter_runs, monkeypatch, tmp_path):
    children = converter_runs("import time; time.sleep(600)")
    monkeypatch.setattr("gruserve.catalog.converter.TIME_LIMIT_S", 0.01)
    with pytest.raises(Refusal, match="took over"):
        Converter(allow_code=False).convert(Path("net.h5"), tmp_path)
    assert not children[0].is_running


def test_closing_stops_a_conversion_and_refuses_the_next(converter_runs, tmp_path):
    children, converter = converter_runs("import time; time.sleep(600)"), Converter(allow_code=False)
    threading.Thread(target=lambda: eventually(lambda: children) and converter.close()).start()
    for words in ("killed by signal 9", "the server is stopping"):
        with pytest.raises(Refusal, match=words):
            converter.convert(Path("net.h5"), tmp_path)
