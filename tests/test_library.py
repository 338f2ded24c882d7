import asyncio
import copy
from unittest.mock import Mock

import numpy as np
import pytest

from gruserve.client import Client
from gruserve.engine.model import Model
from gruserve.errors import BadInput, NotStreamable, Refusal, VersionMismatch
from gruserve.library import load
from tests.support import zoo as models
from tests.support.servers import assert_close

X = models.frames(1, 12)[0]
WANTED = models.gru(X)


@pytest.fixture
def model(zoo):
    return load(zoo / "gru", device="cpu")


def test_a_model_predicts_on_ragged_rows_and_carries_state(model):
    short, long = model.predict([X[:2], X]).output
    assert_close(short, WANTED[:2])
    assert_close(long, WANTED)
    state = model.predict({"x": X[None, :5]}, return_state=True).state
    assert_close(model.predict(X[None, 5:], state=state).output[0], WANTED[5:])


def test_a_stream_steps_forks_and_resets(model):
    stream = model.stream()
    stream.step(X[:4])
    fork = stream.fork()
    with pytest.raises(BadInput, match="finite"):
        stream.step(X * np.inf)
    assert_close(stream.step(X[4:]).output, WANTED[4:])
    assert_close(fork.step(X[4:6]).output, WANTED[4:6])
    stream.reset()
    result = stream.step(list(X))
    assert result.step == 2
    assert_close(result.output, WANTED)


def test_state_moves_between_the_library_and_a_server_of_the_same_version(model, server, zoo):
    stream = model.stream()
    stream.step(X[:4])
    with Client(f"http://127.0.0.1:{server.port}") as client, client.session("gru", state=stream.state()) as session:
        session.step(X[4:8])
        assert_close(model.stream(state=session.state()).step(X[8:]).output, WANTED[8:])
    with pytest.raises(VersionMismatch):
        load(zoo / "sensors", device="cpu").stream(state=stream.state())


def test_a_window_answers_on_its_last_frames_even_for_a_model_that_looks_ahead(zoo):
    model = load(zoo / "windowed", device="cpu")
    stream = model.stream()
    stream.restore(stream.state())
    assert stream.step(X[:1]) == {}
    assert_close(stream.step(X[1:7]).output, models.ahead(X[None, 4:7])[0][0])
    assert_close(model.stream(state=stream.state()).step(X[7:8]).output, models.ahead(X[None, 5:8])[0][0])
    with pytest.raises(NotStreamable):
        model.stream(window=False)
    with pytest.raises(BadInput, match="window"):
        model.stream(window=-1)


def test_processing_apply_in_process(zoo):
    frames = [dict(zip("abc", frame, strict=True)) for frame in X * models.SPREAD + models.CENTER]
    result = load(zoo / "sensors", device="cpu").stream().step(frames)
    assert_close(result.output, WANTED * 2 + 10)
    assert result.label == ["nesw"[index] for index in WANTED.argmax(1)]
    stream = load(zoo / "words", device="cpu").stream(inputs=np.array([1.0, 2.0]))
    assert_close(stream.step("bad film")["last"], models.TABLE[[2, 3]].sum(0) * [1, 2])


def test_what_is_not_one_model_is_refused(zoo, tmp_path):
    with pytest.raises(Refusal, match="name one"):
        load(zoo, device="cpu", bundle_dir=tmp_path)
    with pytest.raises(Refusal, match="nowhere"):
        load(tmp_path / "nowhere", device="cpu", bundle_dir=tmp_path)
    with pytest.raises(Refusal, match="tpu"):
        load(zoo / "gru", device="tpu")


def test_streams_work_inside_an_event_loop_and_after_an_interrupted_step(model, monkeypatch):
    stream = model.stream()

    async def step():
        return stream.step(X[:3]).output

    assert_close(asyncio.run(step()), WANTED[:3])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Model, "run", Mock(side_effect=KeyboardInterrupt))
        stream.step(X)
    assert_close(copy.copy(stream).step(X[3:]).output, WANTED[3:])
    assert_close(stream.step(X[3:]).output, WANTED[3:])
