"""Keras models whose calls hand a state on. Keras itself, called once for each frame, gives what they must stream."""

import numpy as np
import onnx
import pytest

import gruserve
from gruserve.errors import Refusal
from tests.conversion.importers.saving import randomise, save
from tests.support.running import Converted, assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
ROWS, FRAMES = 2, 5
PLANS = [[1, 3, 1], [2, 3]]


def flat(keras, *shape, dtype="float32", name="x"):
    return keras.Input(shape, batch_size=ROWS, dtype=dtype, name=name)


def stacked(keras):
    layers, x = keras.layers, flat(keras, 3)
    y = layers.Reshape((1, 4))(layers.LayerNormalization()(layers.Dense(4)(x)))
    y = layers.GRU(3, stateful=True)(layers.LSTM(4, stateful=True, return_sequences=True)(y))
    return keras.Model(x, layers.Dense(2, activation="softmax")(layers.Concatenate()([y, x])))


def two_inputs(keras):
    layers, x, token = keras.layers, flat(keras, 3), flat(keras, dtype="int32", name="token")
    y = layers.RepeatVector(1)(layers.Add()([x, layers.Embedding(5, 3)(token)]))
    return keras.Model([x, token], layers.GRU(4, stateful=True)(y))


def chain(shape, *makers):
    return lambda keras: keras.Sequential([flat(keras, *shape), *(make(keras.layers) for make in makers)])


def gru(layers):
    return layers.GRU(4, stateful=True)


def one_frame(layers):
    return layers.Reshape((1, 3))


# Each with whether it stays fused.
STATEFUL = {
    "stacked": (stacked, True),
    "two inputs": (two_inputs, True),
    "a length left to Reshape": (chain([3], lambda layers: layers.Reshape((-1, 3)), gru), True),
    "masked": (chain([3], one_frame, lambda layers: layers.Masking(), gru), True),
    "both directions": (chain([3], one_frame, lambda layers: layers.Bidirectional(gru(layers))), True),
    "several steps a call": (chain([6], lambda layers: layers.Reshape((2, 3)), gru), False),
}


def frames_for(tensor):
    rng = np.random.default_rng(1)
    shape = [{"batch": ROWS, "time": FRAMES}.get(axis, axis) for axis in tensor.shape]
    x = rng.integers(0, 5, shape) if "int" in tensor.dtype else rng.normal(size=shape)
    x[0, 2] = 0
    return x.astype(tensor.dtype)


def is_fused(converted):
    ops = {node.op_type for node in onnx.load(converted.folder / "model.onnx").graph.node}
    return bool(ops & {"GRU", "LSTM"}) and "Scan" not in ops


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_model_of_flat_frames_streams_as_its_calls_do(keras, name, tmp_path):
    make, fused = STATEFUL[name]
    model = randomise(make(keras))
    converted = Converted(save(model, "keras", tmp_path).source, tmp_path / "bundle")
    inputs = [frames_for(tensor) for tensor in converted.signature.inputs]
    calls = [[x[:, frame] for x in inputs] for frame in range(FRAMES)]
    wanted = np.stack([model(call if call[1:] else call[0]) for call in calls], 1)
    assert_close(converted.stream(inputs, PLANS), [wanted])
    assert is_fused(converted) == fused
    first = dict(zip([tensor.name for tensor in converted.signature.inputs], calls[0], strict=True))
    assert_close([gruserve.load(converted.folder).predict(first).output], [wanted[:, 0]])


def cell(keras):
    x, h, c = flat(keras, 3), flat(keras, 4, name="h"), flat(keras, 4, name="c")
    y, states = keras.layers.LSTMCell(4)(x, states=[h, c])
    return [x, h, c], [keras.layers.Dense(2)(y), *states]


def layer_of(length):
    def make(keras):
        x, h = flat(keras, length, 3), flat(keras, 4, name="h")
        y, state = keras.layers.GRU(4, return_sequences=length != 1, return_state=True)(x, initial_state=h)
        return [x, h], [keras.layers.Dense(2)(y), state]

    return make


def by_hand(keras):
    x, h = flat(keras, 3), flat(keras, 4, name="h")
    state = keras.layers.Dense(4, activation="tanh")(keras.layers.Concatenate()([x, h]))
    return [x, h], [keras.layers.Dense(2)(state), state]


def state_changed_on_its_way(keras):
    x, h = flat(keras, None, 3), flat(keras, 4, name="h")
    y, state = keras.layers.GRU(4, return_sequences=True, return_state=True)(x, initial_state=h * 2.0)
    return [x, h], [y, state * 0.5]


PAIRED = {
    "a cell": (cell, True),
    "one frame": (layer_of(1), True),
    "any frames": (layer_of(None), True),
    "written by hand": (by_hand, False),
    "changed on its way": (state_changed_on_its_way, True),
}


def paired_model(keras, make):
    inputs, (y, *states) = make(keras)
    pairs = [(name, f"{name}_out") for name in "hc"[: len(states)]]
    ends = [keras.layers.Identity(name=name)(state) for (_, name), state in zip(pairs, states, strict=True)]
    return randomise(keras.Model(inputs, [y, *ends])), pairs


@pytest.mark.parametrize("name", PAIRED)
def test_paired_state_is_fed_back_as_a_caller_would(keras, name, tmp_path):
    make, fused = PAIRED[name]
    model, pairs = paired_model(keras, make)
    converted = Converted(save(model, "keras", tmp_path).source, tmp_path / "bundle", state_pairs=pairs)
    x = frames_for(*converted.signature.inputs)
    state, wanted = [np.zeros((ROWS, 4), "float32")] * len(pairs), []
    for frame in range(FRAMES):
        y, *state = model([x[:, frame].reshape(ROWS, *[1] * (len(model.inputs[0].shape) - 2), 3), *state])
        state = list(map(np.asarray, state))
        wanted.append(np.reshape(y, (ROWS, -1)))
    assert_close(converted.stream([x], PLANS), [np.stack(wanted, 1)])
    assert [tensor.name for tensor in converted.signature.state] == [taken for taken, _ in pairs]
    assert is_fused(converted) == fused


@pytest.mark.parametrize("name", ["a cell", "any frames", "written by hand"])
def test_the_flags_that_would_pair_the_state_are_printed(keras, name, tmp_path):
    model, pairs = paired_model(keras, PAIRED[name][0])
    report = gruserve.convert_checkpoint(save(model, "keras", tmp_path).source, tmp_path / "bundle")
    flags = " ".join(f"--state {taken}={given}" for taken, given in pairs)
    assert any(warning.endswith(f"convert it with {flags}") for warning in report.warnings)


def test_a_pair_of_two_shapes_is_refused(keras, tmp_path):
    model, _ = paired_model(keras, by_hand)
    source = save(model, "keras", tmp_path).source
    with pytest.raises(Refusal, match="one type and one fixed shape"):
        gruserve.convert_checkpoint(source, tmp_path / "bundle", state_pairs=[("x", "h_out")])


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_a_model_of_flat_frames_has_every_export(keras, tmp_path):
    source = save(randomise(stacked(keras)), "keras", tmp_path).source
    report = gruserve.convert_checkpoint(source, tmp_path / "bundle", formats=["savedmodel", "keras"])
    assert {"model.keras", "saved_model"} <= {check.compared.split()[0] for check in report.checks}
