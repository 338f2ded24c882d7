"""`gruserve check` without a GPU. With one that is played, it is in tests/engine/test_device.py."""

import json

import pytest

from gruserve.cli import main
from tests.support.bundles import graph, write_bundle


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_every_kind_of_signature_is_checked_and_timed_on_the_cpu_alone(zoo, capsys):
    assert main(["check", str(zoo), "--device", "cpu", "--json"]) == 0
    reports = {report["name"]: report for report in json.loads(capsys.readouterr().out)["models"]}
    assert reports.keys() == {folder.name for folder in zoo.iterdir()}
    assert [len(reports[name]["checks"]) for name in ("gru", "ahead", "alone")] == [3, 2, 2]
    assert [list(reports[name]["times"]) for name in ("gru", "ahead")] == [["step", "prediction"], ["prediction"]]
    times = reports["gru"]["times"]["prediction"]
    assert [(size["rows"], *size["ms"]) for size in times["sizes"]] == [(n, "cpu") for n in (1, 4, 16, 64, 256)]
    assert times["gpu_wins_from_rows"] is None


def test_a_wrong_bundle_fails_and_the_others_are_still_reported(tmp_path, capsys):
    good, bad = write_bundle(tmp_path / "good"), write_bundle(tmp_path / "bad", seed=1)
    (bad / "model.onnx").write_bytes(graph(2))
    assert main(["check", str(good), str(bad), "--device", "cpu"]) == 1
    said = capsys.readouterr().out
    assert all(words in said for words in ("good: passed", "cpu     gru (GRU)", "bad: FAILED", "'y' is off by"))


@pytest.mark.parametrize("name", ["missing", "empty"])
def test_nothing_to_check_is_refused_and_not_passed(tmp_path, name):
    (tmp_path / "empty").mkdir()
    assert main(["check", str(tmp_path / name), "--device", "cpu"]) == 2
