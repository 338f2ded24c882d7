"""Saved pipelines, against what scikit-learn makes of the same rows."""

import pickle
import random
from contextlib import suppress

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)

from gruserve.checkpoints.pickles import Unreadable
from gruserve.errors import BadInput, Refusal
from gruserve.processing.pipelines import from_sklearn
from tests.processing.building import processing, processor, signature

NAMES = ["rain", "wind", "heat"]
RAW = pd.DataFrame(np.random.default_rng(0).gamma(2, [1, 5, 3], (60, 3)) - [0, 0, 6], columns=NAMES)
HOLED = RAW.mask(np.random.default_rng(1).random(RAW.shape) < 0.2)
INPUT = '[input]\nscaler = "saved"\n'


def by_columns(*parts, **options):
    return ColumnTransformer([(f"part{n}", *part) for n, part in enumerate(parts)], **options)


PIPELINES = {
    "two scalers": (make_pipeline(RobustScaler(), MinMaxScaler(clip=True), StandardScaler()), RAW),
    "a passthrough step": (Pipeline([("a", "passthrough"), ("b", StandardScaler())]), RAW),
    "imputer": (SimpleImputer(), HOLED),
    "median, then scaled": (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), HOLED),
    "scaled, then constant": (make_pipeline(StandardScaler(), SimpleImputer(strategy="constant")), HOLED),
    "a mark for gaps": (SimpleImputer(missing_values=-999), HOLED.fillna(-999)),
    "yeo-johnson": (PowerTransformer(), RAW),
    "box-cox": (PowerTransformer("box-cox", standardize=False), RAW.abs()),
    "by name": (by_columns((StandardScaler(), ["heat"]), (MinMaxScaler(), ["wind", "rain"])), RAW),
    "remainder": (by_columns((PowerTransformer(), [2]), remainder="passthrough"), RAW),
    "scaled remainder": (by_columns(("passthrough", slice(1, 2)), remainder=StandardScaler()), RAW),
    "weights": (by_columns((RobustScaler(), [True] * 3), (MinMaxScaler(), []), transformer_weights={"part0": 3}), RAW),
    "nested": (
        make_pipeline(
            by_columns((make_pipeline(SimpleImputer(), PowerTransformer()), ["wind"]), remainder=SimpleImputer()),
            by_columns((MinMaxScaler(), [2, 0]), remainder="passthrough"),
        ),
        HOLED,
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_does_what_scikit_learn_does(tmp_path, name):
    pipeline, rows = PIPELINES[name]
    joblib.dump(pipeline.fit(rows[:20]), tmp_path / "saved")
    assert processing(tmp_path, INPUT).inputs[0].features == tuple(NAMES)
    assert_allclose(processor(tmp_path, INPUT).scale("x", rows.to_numpy()), pipeline.transform(rows), 1e-6, 1e-7)


def test_features_may_come_in_another_order_and_dropped_columns_may_come_along(tmp_path):
    pipeline = by_columns((StandardScaler(), ["heat"]), ("drop", ["wind"]), (MinMaxScaler(), ["rain"])).fit(RAW)
    joblib.dump(pipeline, tmp_path / "saved")
    for features in ["rain", "heat"], ["heat", "rain"]:
        text, model = f"{INPUT}features = {features}", signature(("batch", "time", 2))
        scaled = processor(tmp_path, text, model).scale("x", RAW[features].to_numpy())
        assert_allclose(scaled, pipeline.transform(RAW), 1e-6, 1e-7)
        assert processing(tmp_path, text, model).inputs[0].other_keys == ("wind",)


def test_an_output_goes_back_through_the_pipeline_of_its_column(tmp_path):
    heat = make_pipeline(PowerTransformer(), MinMaxScaler())
    pipeline = by_columns((heat, ["heat"]), remainder=StandardScaler()).fit(RAW)
    joblib.dump(pipeline, tmp_path / "saved")
    y = np.linspace(0, 1, 9)[:, None]
    applied = processor(tmp_path, INPUT + '[output]\nscaler = {columns = ["heat"]}')
    assert_allclose(applied.unscale("y", y), pipeline["part0"].inverse_transform(y), 1e-9)


def test_a_value_that_box_cox_has_no_result_for_is_refused_and_not_filled(tmp_path):
    joblib.dump(make_pipeline(PowerTransformer("box-cox"), SimpleImputer()).fit(RAW.abs()), tmp_path / "saved")
    for value in 0, -1:
        with pytest.raises(BadInput):
            processor(tmp_path, INPUT).scale("x", np.array([[1.0, value, 1]]))


@pytest.mark.parametrize(
    ("pipeline", "rows", "cause"),
    [
        (make_pipeline(StandardScaler(), PCA()), RAW, "PCA"),
        (by_columns((OneHotEncoder(), ["rain"])), RAW, "OneHotEncoder"),
        (make_pipeline(FunctionTransformer(np.abs), StandardScaler()), RAW, "FunctionTransformer"),
        (SimpleImputer(add_indicator=True), HOLED, "add_indicator"),
        (by_columns((StandardScaler(), [0, 1]), (MinMaxScaler(), [1])), RAW, "a column twice"),
    ],
)
def test_other_steps_are_refused_by_name(tmp_path, pipeline, rows, cause):
    joblib.dump(pipeline.fit(rows), tmp_path / "saved")
    with pytest.raises(Refusal, match=cause):
        processing(tmp_path, INPUT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_damaged_pipeline_is_read_or_refused():
    whole, chance = pickle.dumps(PIPELINES["nested"][0].fit(HOLED)), random.Random(0)
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.choice(whole)
        with suppress(Unreadable):
            assert np.isfinite([s.first for own in from_sklearn(bytes(data)).scaler.stages for s in own]).all()
