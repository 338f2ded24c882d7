"""SavedModels whose graphs only a GPU can run."""

import numpy as np
import pytest

from gruserve.conversion.frameworks import WORKER_VARIABLE
from gruserve.errors import Refusal
from tests.support.running import Converted, assert_close

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]


def test_a_saved_model_of_cudnn_operations_converts_from_its_configs_or_an_architecture(tmp_path, monkeypatch):
    import tensorflow as tf
    import tf_keras as keras
    from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU

    monkeypatch.setenv(WORKER_VARIABLE, "keras2")
    rng = np.random.default_rng(0)
    on_gpu, on_cpu = (
        keras.Sequential([keras.Input((None, 3)), kind(5, return_sequences=True), keras.layers.Dense(2)])
        for kind in (CuDNNGRU, keras.layers.GRU)
    )
    on_gpu.set_weights([rng.normal(0, 0.5, weight.shape) for weight in on_gpu.get_weights()])
    source = tmp_path / "saved_model"
    serve = tf.function(lambda x: on_gpu(x), input_signature=[tf.TensorSpec([None, None, 3])])
    on_gpu.save(source, save_traces=False, signatures=serve)
    assert b"CudnnRNN" in (source / "saved_model.pb").read_bytes()
    # Keras's own loader turns cuDNN weights into a plain GRU's, from HDF5 only.
    on_gpu.save_weights(tmp_path / "weights.h5")
    on_cpu.load_weights(tmp_path / "weights.h5")
    x = rng.normal(size=(3, 6, 3)).astype("float32")

    assert_close(Converted(source, tmp_path / "from-configs").predict(x), [on_cpu(x)])

    (source / "keras_metadata.pb").unlink()
    with pytest.raises(Refusal, match="CudnnRNN"):
        Converted(source, tmp_path / "bare")
    (tmp_path / "model.json").write_text(on_gpu.to_json())
    converted = Converted(source, tmp_path / "from-json", architecture=tmp_path / "model.json")
    assert_close(converted.predict(x), [on_cpu(x)])
