import numpy as np
import pytest

from gruserve.conversion.frameworks import Framework
from gruserve.conversion.importers.request import Request
from gruserve.conversion.importers.tensorflow_graphs.importer import import_bare_saved_model, import_frozen_graph
from gruserve.errors import Refusal
from tests.conversion.graphs import Converted, assert_same, golden, random
from tests.support.paths import CHECKPOINTS

pytestmark = pytest.mark.tensorflow
KERNEL, RECURRENT = random(3, 4), random(4, 4)


@pytest.fixture
def tf(as_worker):
    as_worker(Framework.TENSORFLOW)
    import tensorflow as tf

    return tf


def recur(tf, x, start):
    frames = tf.transpose(x, [1, 0, 2])
    return tf.transpose(tf.scan(lambda h, frame: tf.tanh(frame @ KERNEL + h @ RECURRENT), frames, start), [1, 0, 2])


def by_hand(x):
    h = np.zeros((len(x), 4))
    return [np.stack([h := np.tanh(frame @ KERNEL + h @ RECURRENT) for frame in x.transpose(1, 0, 2)], 1)]


def frozen(tf, file, build):
    with tf.Graph().as_default() as graph:
        build()
    file.write_bytes(graph.as_graph_def().SerializeToString())
    return file


def test_a_keras_3_export_gives_its_numbers_and_streams(tf, sandbox, tmp_path):
    case = "keras341-subclassed-export"
    converted = Converted(import_bare_saved_model(Request(CHECKPOINTS / case / "saved_model"), sandbox), tmp_path)
    inputs, outputs = golden(case)
    assert_same(converted.chunked(*inputs), outputs)
    converted.assert_matches_its_reference()


def test_state_left_in_a_variable_is_not_the_start(tf, sandbox, tmp_path):
    module = tf.Module()
    module.state = tf.Variable(random(2, 4))

    @tf.function(input_signature=[tf.TensorSpec([2, 5, 3], name="x")], autograph=False)
    def serve(x):
        y = recur(tf, x, module.state.read_value())
        module.state.assign(y[:, -1])
        return {"y": y}

    tf.saved_model.save(module, str(tmp_path / "saved"), serve)
    converted, x = Converted(import_bare_saved_model(Request(tmp_path / "saved"), sandbox), tmp_path), random(3, 9, 3)
    assert_same(converted.chunked(x), by_hand(x))
    assert "zeros" in converted.imported.warnings[0]
    converted.assert_matches_its_reference()


def test_a_frozen_graph_is_cut_behind_its_front_end(tf, sandbox, tmp_path):
    def build():
        raw = tf.io.decode_raw(tf.io.read_file(tf.compat.v1.placeholder(tf.string, [], "path")), tf.float32)
        tf.identity(recur(tf, tf.reshape(raw, [1, 5, 3], "features"), tf.zeros([1, 4])), "result")

    file, x = frozen(tf, tmp_path / "graph.pb", build), random(3, 9, 3)
    with pytest.raises(Refusal, match=r"graph\.pb.*ReadFile.*--inputs"):
        import_frozen_graph(Request(file), sandbox)
    with pytest.raises(Refusal, match=r"no tensor 'feature'.*features:0"):
        import_frozen_graph(Request(file, inputs=("feature",)), sandbox)
    converted = Converted(import_frozen_graph(Request(file, inputs=("features:0",)), sandbox), tmp_path)
    assert [tensor.name for tensor in converted.signature.inputs + converted.signature.outputs] == [
        "features:0",
        "result",
    ]
    assert_same(converted.chunked(x), by_hand(x))
    converted.assert_matches_its_reference()


def test_graphs_that_cannot_be_served_are_refused_by_node(tf, tmp_path):
    def x():
        return tf.compat.v1.placeholder(tf.float32, [1, 1, 3])

    for build, message in [
        (lambda: tf.raw_ops.CudnnRNN(input=x(), input_h=x(), input_c=x(), params=tf.zeros([9])), "CudnnRNN.*GPU"),
        (lambda: tf.numpy_function(np.negative, [x()], tf.float32, stateful=False), "PyFunc.*Python"),
        (lambda: tf.raw_ops.VariableV2(shape=[3], dtype=tf.float32) + x(), "not frozen"),
        (lambda: tf.math.lgamma(x()), "Lgamma.*ONNX"),
    ]:
        with pytest.raises(Refusal, match=rf"graph\.pb.*{message}"):
            import_frozen_graph(Request(frozen(tf, tmp_path / "graph.pb", build)))
    (tmp_path / "graph.pb").write_bytes((tmp_path / "graph.pb").read_bytes()[:30])
    with pytest.raises(Refusal, match=r"graph\.pb is damaged"):
        import_frozen_graph(Request(tmp_path / "graph.pb"))


@pytest.mark.parametrize("when", ["called", "loaded"])
def test_a_saved_model_that_writes_a_file_is_never_run(tf, tmp_path, when):
    target = tmp_path / "written"

    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])

        def _initialize(self):
            tf.io.write_file(str(target), "")

    @tf.function(input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    def serve(x):
        if when == "called":
            tf.io.write_file(str(target), "")
        return -x

    module = tf.Module()
    module.resource = Resource() if when == "loaded" else None
    tf.saved_model.save(module, str(tmp_path / "saved"), serve)
    with pytest.raises(Refusal, match="WriteFile"):
        import_bare_saved_model(Request(tmp_path / "saved"))
    assert not target.exists()


def test_a_function_of_one_frame_a_call_streams_the_variables_that_it_writes(tf, sandbox, tmp_path):
    module = tf.Module()
    module.h, module.total = tf.Variable(random(1, 4), name="h"), tf.Variable(random(1, 4), name="total")

    @tf.function(input_signature=[tf.TensorSpec([1, 3], name="x")])
    def step(x):
        h = tf.tanh(x @ KERNEL + module.h @ RECURRENT)
        before = module.total.read_value()
        module.h.assign(h)
        module.total.assign_add(h)
        return {"y": before + h}

    tf.saved_model.save(module, str(tmp_path / "saved"), step)
    converted = Converted(import_bare_saved_model(Request(tmp_path / "saved"), sandbox), tmp_path)
    x = random(2, 6, 3)
    assert [state.name for state in converted.signature.state] == ["h", "total"], converted.imported.warnings
    assert_same(converted.chunked(x), [by_hand(x)[0].cumsum(1)])
    converted.assert_matches_its_reference()
