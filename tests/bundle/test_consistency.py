import pytest

from gruserve.bundle.processing import InputProcessing, OutputProcessing, Processing, Scaler
from gruserve.engine.model import load_model
from gruserve.errors import Refusal
from tests.support.bundles import write_bundle


@pytest.mark.parametrize(
    ("inputs", "outputs", "said"),
    [
        ([InputProcessing("z")], [], "'z', which the model does not have"),
        ([InputProcessing("x", ("a", "b"))], [], "2 of the 3 features"),
        ([InputProcessing("x", scaler=Scaler((0.0, 0.0), (1.0,)))], [], "scaler"),
        ([InputProcessing("x", scaler=Scaler((0.0,), (0.0,)))], [], "scaler"),
        ([], [OutputProcessing("y", labels=("no", "yes"))], "2 labels"),
    ],
)
def test_processing_that_do_not_fit_the_model_are_refused_at_load(tmp_path, inputs, outputs, said):
    write_bundle(tmp_path, processing=Processing(inputs=tuple(inputs), outputs=tuple(outputs)))
    with pytest.raises(Refusal, match=said):
        load_model("a", tmp_path)
