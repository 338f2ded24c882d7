import pytest

from gruserve.engine.model import load_model
from gruserve.errors import Refusal
from gruserve.surroundings.spec import InputSurroundings, OutputSurroundings, Scaler, Surroundings
from tests.engine.bundles import write_bundle


@pytest.mark.parametrize(
    ("inputs", "outputs", "said"),
    [
        ([InputSurroundings("z")], [], "'z', which the model does not have"),
        ([InputSurroundings("x", ("a", "b"))], [], "2 of the 3 features"),
        ([InputSurroundings("x", scaler=Scaler((0.0, 0.0), (1.0,)))], [], "scaler"),
        ([InputSurroundings("x", scaler=Scaler((0.0,), (0.0,)))], [], "scaler"),
        ([], [OutputSurroundings("y", labels=("no", "yes"))], "2 labels"),
    ],
)
def test_surroundings_that_do_not_fit_the_model_are_refused_at_load(tmp_path, inputs, outputs, said):
    write_bundle(tmp_path, surroundings=Surroundings(inputs=tuple(inputs), outputs=tuple(outputs)))
    with pytest.raises(Refusal, match=said):
        load_model("a", tmp_path)
