import re
import shutil
import tomllib

import numpy as np
import pytest

from tests.support.manual import follow_page
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def forecast(tmp_path, monkeypatch):
    """What Keras makes of the two readings in the examples, in a copy of the checkout's models."""
    import keras

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(ROOT / "models", "models")
    scaler = tomllib.loads((ROOT / "models" / "model.toml").read_text("utf-8"))["input"]["scaler"]
    readings = (np.array([[[25.6, 85, 991], [27.2, 79, 991]]]) - scaler["mean"]) / scaler["std"]
    scaled = float(keras.saving.load_model("models/weather.keras")(readings)[0, 0])
    return pytest.approx(scaled * scaler["std"][0] + scaler["mean"][0], rel=2e-5)


@pytest.mark.tensorflow
def test_the_readmes_examples_give_kerass_forecast(forecast):
    names, (whole, session, _, second) = follow_page("README.md")
    assert whole["outputs"] == {"forecast": [[forecast]]}
    assert session["id"] == "roof"
    assert second == {"step": 1, "outputs": {"forecast": [forecast]}}
    assert names["forecast"].item() == forecast


@pytest.mark.tensorflow
def test_the_librarys_example_gives_kerass_forecast(forecast):
    names, _ = follow_page("docs/library.md")
    assert [names["whole"].item(), names["last"].item()] == [forecast, forecast]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
