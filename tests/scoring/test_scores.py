import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gruserve
from gruserve.scoring import scorer
from tests.support import zoo as models
from tests.support.running import Case
from tests.support.servers import assert_close

X = models.frames(2, 7)
WANTED = [models.gru(row) for row in X]
ONE = "f,g,h\n" + "".join(f"{f},{g},{h}\n" for f, g, h in X[0])
TWO = "site,f,g,h\n" + "".join(
    f"{s},{f},{g},{h}\n" for t in range(7) for s, (f, g, h) in zip("NS", X[:, t], strict=True)
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(scorer, "MAX_CHUNK_ROWS", 5)


def numbers(table, first_column):
    assert isinstance(table, list), table
    return np.array([row[first_column:] for row in table[1:]], float)


def test_each_row_gets_the_answer_of_one_long_call(predict):
    table = predict("gru", ONE)
    assert table[0] == ["row", "y.0", "y.1", "y.2", "y.3"]
    assert_close(numbers(table, 0), np.c_[1:8, WANTED[0]])


def test_interleaved_series_keep_their_own_state_and_the_files_order(predict):
    table = predict("gru", TWO, "--id", "site")
    assert [row[1] for row in table] == ["site", *"NS" * 7]
    assert_close(numbers(table, 2), np.stack(WANTED, 1).reshape(14, 4))
    last = predict("gru", TWO, "--id", "site", "--last")
    assert [row[:2] for row in last[1:]] == [["13", "N"], ["14", "S"]]
    assert_close(numbers(last, 2), [wanted[-1] for wanted in WANTED])


def test_a_window_answers_on_the_last_rows_of_its_series(predict):
    wanted = [models.gru(X[site, max(0, t - 2) : t + 1])[-1] for t in range(7) for site in range(2)]
    assert_close(numbers(predict("gru", TWO, "--id", "site", "--window", 3), 2), wanted)
    assert_close(numbers(predict("gru", TWO, "--id", "site", "--window", 3, "--last"), 2), wanted[-2:])


def test_rows_without_an_answer_are_left_out(predict):
    assert_close(numbers(predict("strided", ONE), 0), np.c_[[3, 5, 7], X[0, 2::2]])
    assert_close(
        numbers(predict("fixed", ONE), 1), [models.fixed(X[:1, t : t + 4].swapaxes(1, 2))[0][0] for t in range(4)]
    )
    assert "as many rows as the model needs" in predict("fixed", "f,g,h\n1,2,3\n")


def test_a_model_that_looks_ahead_sees_each_whole_series(predict):
    assert_close(numbers(predict("ahead", TWO, "--id", "site"), 2), models.ahead(X)[0].reshape(14, 3))
    assert_close(numbers(predict("windowed", ONE, "--window", 0), 1), models.ahead(X)[0][0])
    assert "line 2: in the series that starts here" in predict("ahead", "f,g,h\n1,2,3\n")


def test_named_columns_are_scaled_and_answers_labelled(predict):
    raw = X[0] * models.SPREAD + models.CENTER
    table = predict("sensors", "C,when,a,B\n" + "".join(f"{c},noon,{a},{b}\n" for a, b, c in raw), "--keep", "when")
    assert table[0] == ["row", "when", "label", "y.n", "y.e", "y.s", "y.w"]
    assert [row[1:3] for row in table[1:]] == [["noon", "nesw"[index]] for index in WANTED[0].argmax(1)]
    assert_close(numbers(table, 3), WANTED[0] * 2 + 10)


def test_static_inputs_bools_and_text_have_their_columns(predict):
    sums = models.tokens([[1, 4]], [[2, 3]])[0][:, 0]
    assert_close(numbers(predict("tokens", "id,u,v\n1,2,3\n4,2,3\n"), 1), np.c_[sums, sums])
    assert "line 3: input 'gain' has no time axis" in predict("tokens", "id,u,v\n1,2,3\n4,2,9\n")
    assert_close(numbers(predict("alone", "f,g,h,k\n1,2,3,TRUE\n5,5,5,0\n"), 1), [[1, 2, 3]] * 2)
    table = predict("words", 'u,v,review\n1,1,"good, film"\n1,1,bad\n', "--columns", "review,u,v")
    assert_close(numbers(table, 3), models.TABLE[[3, 2]])


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ("tokens", "id,u,v\n1,2,3\n\n5,2,3\n", "line 4: input 'ids' must hold tokens of its vocabulary"),
        ("gru", ONE + "1,2,1e39\n", "line 9: input 'x' must hold numbers that fit float32"),
        ("alone", "f,g,h,k\n3e38,0,0,1\n3e38,0,0,1\n", "line 3: the model's output 'y' came out as NaN or infinity"),
    ],
)
def test_a_value_that_the_model_refuses_is_found_by_its_line(predict, model, content, message):
    assert message in predict(model, content)


def test_copied_text_cannot_become_a_formula(predict):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", "＝1", "x;=1", "x\r=1", "-5", "plain"]
    table = predict("gru", "=h,f,g,h\n" + "".join(f'"{cell}",1,2,3\n' for cell in cells), "--keep", "=h")
    wanted = ["'=h", "'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "'＝1", "x;'=1", "x\r'=1", "-5", "plain"]
    assert [row[1] for row in table] == wanted


def test_an_output_file_is_whole_or_untouched(predict, tmp_path):
    output = tmp_path / "scores.csv"
    assert predict("gru", ONE, "--output", output) == []
    whole = output.read_text()
    assert len(whole.splitlines()) == 8
    assert "line 9" in predict("gru", ONE + "1,2,x\n", "--output", output)
    assert "is the file to be scored" in predict("gru", ONE, "--output", tmp_path / "data.csv")
    assert (output.read_text(), sorted(file.name for file in tmp_path.iterdir())) == (whole, ["data.csv", "scores.csv"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_pipe_is_scored_with_a_progress_bar_on_the_terminal(zoo):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "gruserve", "predict", zoo / "gru", "-", "--device", "cpu"]
    done = subprocess.run(command, input=ONE.encode(), stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"scoring: 100%" in shown.read(4096)
    assert len(done.stdout.splitlines()) == 8


def test_a_checkpoint_that_needs_options_takes_those_of_convert(predict, tmp_path):
    case = Case("keras216-cudnn-bigru-weights-cudnn-json")
    weights = shutil.copy(case.source, tmp_path)
    [x], [y] = case.golden("x"), case.golden("y")
    text = "\n".join(",".join(map(str, np.atleast_1d(frame))) for frame in x[0])
    table = predict(weights, text, "--header-line", 0, "--architecture", case.options["architecture"])
    assert_close(numbers(table, 1)[-1], y[0])
    with pytest.raises(gruserve.Refusal, match=r"set architecture under \[convert\] in a model.toml"):
        gruserve.load(weights, device="cpu", bundle_dir=tmp_path / "bundles")


def test_of_two_bad_rows_in_different_series_the_first_is_named(predict):
    assert "line 3:" in predict("gru", "id,f,g,h\na,1,2,3\nb,1,2,1e39\na,1,2,1e39\n", "--id", "id")
