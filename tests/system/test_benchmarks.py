"""The benchmark's verdicts. Its figures are not tested: they belong to a quiet machine."""

import numpy as np
import pytest

pytest.importorskip("uvloop")

from benchmarks.report import Results, publish, table
from benchmarks.rows import GPU_ROWS, ROWS, plan
from benchmarks.workload import check


def test_a_row_is_judged_by_the_ratio_of_medians():
    row = next(row for row in ROWS if row.against.label.startswith("Triton"))
    for ours, verdict in (([40, 50, 900], "| 0.50 | 0.40 to 9.00 | 0.5: met |"), ([40, 51, 60], "0.5: **missed**")):
        samples = {row.ours.measure: [{"cpu_us": us} for us in ours], row.against.measure: [{"cpu_us": 100}] * 3}
        assert verdict in table(Results("2x128", [row], samples))


@pytest.mark.parametrize("got", [np.full((2, 8), 1e-4), np.full((2, 8), np.nan), np.zeros((1, 8)), np.zeros(())])
def test_a_wrong_reply_ends_the_run(got):
    with pytest.raises(AssertionError, match="mosec"):
        check("mosec", got, np.zeros((2, 8)))


def test_the_gpus_rows_are_measured_on_a_gpu_or_by_name():
    assert list(plan(None, None, has_gpu=False)) == ["2x128", "1x32", "2x512"]
    assert plan(None, None, has_gpu=True)["2x1024"] == GPU_ROWS
    assert plan(["gpu"], None, has_gpu=False) == {"2x1024": GPU_ROWS}
    assert plan(["gpu"], ["1x32"], has_gpu=False) == {"1x32": GPU_ROWS}


def test_publishing_replaces_only_the_results(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nold\n<!-- end of results -->\nafter\n")
    publish("new \\1\n", page)
    assert page.read_text() == "before\n<!-- results -->\nnew \\1\n<!-- end of results -->\nafter\n"
