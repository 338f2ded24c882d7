"""Saves scalers with whichever scikit-learn runs this, beside what they give. Runs on Python 3.6 and later."""

import json
import pickle
from pathlib import Path

import numpy as np
import sklearn
from sklearn import preprocessing

try:
    from sklearn.externals import joblib
except ImportError:
    import joblib

folder = Path(__file__).parent / sklearn.__version__
folder.mkdir()
raw = np.random.RandomState(0).normal([1000, 0, -5], [20, 1, 0.01], (6, 3))
scaled = {}
for kind in ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"):
    scaler = getattr(preprocessing, kind)().fit(raw)
    (folder / (kind + ".pkl")).write_bytes(pickle.dumps(scaler))
    joblib.dump(scaler, str(folder / (kind + ".joblib")))
    scaled[kind] = scaler.transform(raw).tolist()
(folder / "golden.json").write_text(json.dumps({"raw": raw.tolist(), "scaled": scaled}))
