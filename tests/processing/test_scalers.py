import json
import os
import pickle
import random
import zlib
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, QuantileTransformer, RobustScaler, StandardScaler

from gruserve.checkpoints.pickles import MAX_BYTES, Unreadable
from gruserve.errors import BadInput, Refusal
from gruserve.processing.pipelines import from_sklearn
from tests.processing.building import processing, processor, signature

RAW = np.random.default_rng(0).normal([1000, 0, -5], [20, 1, 0.01], (30, 3))
BOTH = '[input]\nscaler = "scaler.pkl"\n[output]\nscaler = "scaler.pkl"'
SAME_SHAPE = signature(y=("batch", "time", 3))
OLD = sorted(file for file in (Path(__file__).parent / "scalers").glob("*/*Scaler.*"))
WRITERS = {f"pickle{n}": lambda s, f, n=n: f.write_bytes(pickle.dumps(s, n)) for n in range(6)} | {
    f"joblib-{c}": lambda s, f, c=c: joblib.dump(s, f, compress=c) for c in (0, 3, "gzip", "bz2", "xz", "lzma")
}


def named(scaler):
    scaler.fit(RAW).feature_names_in_ = np.array(["pressure", "wind", "température"], object)
    return scaler


@pytest.mark.parametrize(
    "scaler",
    [
        StandardScaler(),
        StandardScaler(with_mean=False),
        StandardScaler(with_std=False),
        MinMaxScaler(),
        MinMaxScaler((-1, 1)),
        MinMaxScaler((-1, 3), clip=True),
        MaxAbsScaler(),
        RobustScaler(),
        RobustScaler(with_centering=False, unit_variance=True),
        RobustScaler(with_scaling=False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("constant_column", [False, True])
def test_a_saved_scaler_does_what_scikit_learn_does(tmp_path, scaler, constant_column):
    joblib.dump(scaler.fit(RAW[:8] * [1, not constant_column, 1]), tmp_path / "scaler.pkl")
    applied = processor(tmp_path, BOTH, SAME_SHAPE)
    assert_allclose(applied.scale("x", RAW), scaler.transform(RAW), rtol=1e-6, atol=1e-9)
    assert_allclose(applied.unscale("y", RAW[None])[0], scaler.inverse_transform(RAW), rtol=1e-12)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_way_of_saving_gives_the_numbers_and_column_names(tmp_path, writer):
    scaler = named(StandardScaler())
    WRITERS[writer](scaler, tmp_path / "scaler.pkl")
    (spec,) = processing(tmp_path, '[input]\nscaler = "scaler.pkl"').inputs
    assert (spec.scaler.center, spec.scaler.spread) == (tuple(scaler.mean_), tuple(scaler.scale_))
    assert spec.features == ("pressure", "wind", "température")


@pytest.mark.parametrize("file", OLD, ids=lambda file: f"{file.parent.name}-{file.name}")
def test_scalers_of_old_versions_are_read(tmp_path, file):
    golden = json.loads((file.parent / "golden.json").read_text())
    (tmp_path / "scaler.pkl").write_bytes(file.read_bytes())
    scaled = processor(tmp_path, BOTH, SAME_SHAPE).scale("x", np.array(golden["raw"]))
    assert_allclose(scaled, golden["scaled"][file.stem], rtol=1e-6, atol=1e-9)


def test_named_columns_follow_the_features_and_an_output_takes_its_own(tmp_path):
    scaler = named(StandardScaler())
    joblib.dump(scaler, tmp_path / "s")
    text = '[input]\nfeatures = ["wind", "pressure"]\nscaler = "s"\n[output]\nscaler = {columns = ["pressure"]}'
    found = processing(tmp_path, text, signature(("batch", "time", 2), ("batch", 12)))
    assert found.inputs[0].scaler.center == (scaler.mean_[1], scaler.mean_[0])
    assert found.outputs[0].scaler.center == (scaler.mean_[0],)


def test_features_that_contradict_the_scalers_names_are_refused(tmp_path):
    joblib.dump(named(StandardScaler()), tmp_path / "s")
    with pytest.raises(Refusal, match=r"input\.scaler: .*disagrees"):
        processing(tmp_path, '[input]\nfeatures = ["wind", "pressure", "heat"]\nscaler = "s"')


def test_a_range_given_as_numbers_is_a_min_max_scaler(tmp_path):
    text = f"[input.scaler]\nmin = {RAW.min(0).tolist()}\nmax = {RAW.max(0).tolist()}\nrange = [-1, 1]"
    assert_allclose(processor(tmp_path, text).scale("x", RAW), MinMaxScaler((-1, 1)).fit_transform(RAW), atol=1e-6)


def test_scaling_keeps_digits_that_float32_would_lose(tmp_path):
    applied = processor(tmp_path, "[input]\nscaler = {mean = 1.7e9, std = 0.5}")
    scaled = applied.scale("x", np.array([[1.7e9 + 0.25] * 3]))
    assert (scaled.dtype, scaled.tolist()) == (np.float32, [[0.5] * 3])
    with pytest.raises(BadInput, match="too large for float32"):
        applied.scale("x", np.full((1, 3), 3e38))


def test_features_before_time_are_scaled_along_their_own_axis(tmp_path):
    applied = processor(tmp_path, "[input]\nscaler = {mean = [1, 2], std = 1}", signature(("batch", 2, "time")))
    assert applied.scale("x", np.zeros((2, 2))).tolist() == [[-1, -1], [-2, -2]]
    assert applied.scale("x", np.zeros((1, 2, 2))).tolist() == [[[-1, -1], [-2, -2]]]


def test_code_in_a_pickle_never_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    scaler = StandardScaler().fit(RAW)
    scaler.extra = MakesFolder()
    joblib.dump(scaler, tmp_path / "scaler.pkl")
    assert processing(tmp_path, BOTH, SAME_SHAPE).inputs[0].scaler.center == tuple(scaler.mean_)
    joblib.dump(MakesFolder(), tmp_path / "scaler.pkl")
    with pytest.raises(Refusal, match=r"input\.scaler: .*mkdir"):
        processing(tmp_path, BOTH, SAME_SHAPE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (StandardScaler(), "never fitted"),
        (QuantileTransformer(), "QuantileTransformer"),
        (make_pipeline(StandardScaler()), "Pipeline that was never fitted"),
        ({"x": StandardScaler().fit(RAW)}, "does not hold one of StandardScaler"),
    ],
)
def test_other_saved_objects_are_refused_with_the_cause(saved, cause):
    with pytest.raises(Unreadable, match=cause):
        from_sklearn(pickle.dumps(saved))


def test_a_file_that_inflates_without_bound_is_refused():
    with pytest.raises(Unreadable, match="too much"):
        from_sklearn(zlib.compress(bytes(2 * MAX_BYTES), 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("writer", ["pickle0", "pickle2", "pickle5", "joblib-0", "joblib-3"])
def test_a_damaged_file_gives_a_scaler_or_a_refusal(tmp_path, writer):
    WRITERS[writer](named(MinMaxScaler()), tmp_path / "s")
    whole, chance = (tmp_path / "s").read_bytes(), random.Random(0)
    with pytest.raises(Unreadable):
        from_sklearn(whole[: len(whole) // 2])
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.choice(whole)
        with suppress(Unreadable):
            assert np.isfinite(from_sklearn(bytes(data)).scaler.spread).all()
