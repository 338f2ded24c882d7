"""The model, the frames that are sent to it, and the answers that it must give, by a plain float64 evaluation."""

import shutil
import sys
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx

from benchmarks.environments import CACHE, PROGRAMS, python_for, run_quietly, short_digest

SIZES = {"2x128": "two GRU(128)", "1x32": "one GRU(32)", "2x512": "two GRU(512)", "2x1024": "two GRU(1024)"}
FEATURES = 32
OUTPUTS = 8
PREDICT_FRAMES = 100
BULK_ROWS = 256
LONG_FRAMES = 100_000
TOLERANCE = 2e-5
# Session s follows stream s % STREAMS, which repeats after PERIOD frames. Both are primes, so neighbours differ.
STREAMS = 17
PERIOD = 251
FRAMES = np.random.default_rng(0).normal(size=(STREAMS, PERIOD, FEATURES)).astype("<f4")
WINDOW = 24
NAMES = [f"sensor_{number}" for number in range(FEATURES)]
LABELS = [f"class {number}" for number in range(OUTPUTS)]
SCALERS = {
    "input": {"mean": np.linspace(-1, 1, FEATURES).tolist(), "std": np.linspace(0.5, 2, FEATURES).tolist()},
    "output": {"mean": np.linspace(10, 20, OUTPUTS).tolist(), "std": np.linspace(1, 3, OUTPUTS).tolist()},
}
_TABLES = {side: f"scaler = {{mean = {each['mean']}, std = {each['std']}}}\n" for side, each in SCALERS.items()}
# The model.toml of each variant of the model.
VARIANTS = {
    "bare": "",
    "scalers": f"[input]\nfeatures = {NAMES}\n{_TABLES['input']}[output]\n{_TABLES['output']}",
    "tokens": "",
    "tokens and labels": f"[output]\nlabels = {LABELS}\n",
    "a window": f"window = {WINDOW}\n",
    "characters": "",
    "items": "",
}
# The variants that score classes. Their tokens stand for the first so many frames, as far as there are any.
CLASSES = {"characters": 96, "items": 50_000}
TOP = 20


@cache
def keras_files() -> Path:
    program = PROGRAMS / "keras_models.py"
    folder = CACHE / f"models-{short_digest(program.read_text(), FRAMES.tobytes().hex())}"
    if not (folder / "finished").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "frames.npy", FRAMES)
        run_quietly(python_for("Keras"), program, "write", folder)
        (folder / "finished").touch()
    return folder


def convert_command(checkpoint: Path, output: Path) -> list[str | Path]:
    return [sys.executable, "-m", "gruserve", "convert", checkpoint, "--output", output]


def export_command(checkpoint: Path, output: Path) -> list[str | Path]:
    return [python_for("Keras"), PROGRAMS / "keras_models.py", "export", checkpoint, output.with_suffix(".onnx")]


def check(who: str, got: np.ndarray, expected: np.ndarray) -> None:
    if got.shape != expected.shape:
        raise AssertionError(f"{who} answered with shape {got.shape}, not {expected.shape}")
    np.testing.assert_allclose(got, expected, rtol=TOLERANCE, atol=TOLERANCE, err_msg=f"{who} gave wrong answers")


class Workload:
    """Where it scores classes, its `answers` are the last layer's state, of which `scores` makes the rest."""

    frames = FRAMES

    def __init__(self, size: str, scratch: Path, variant: str = "bare") -> None:
        self.size, self.variant = size, variant
        self.scratch = scratch
        self.classes = CLASSES.get(variant)
        self.takes_tokens = variant.startswith("tokens") or bool(self.classes)
        self.scalers = SCALERS if variant == "scalers" else {}
        self.weights = keras_files() / (f"{size}-{self.classes}.npz" if self.classes else f"{size}.npz")
        self.checkpoint = self.weights.with_name(f"{self.weights.stem}{'-tokens' * variant.startswith('tokens')}.keras")
        with np.load(self.weights) as arrays:
            *recurrent, self._kernel, self._bias = (array.astype("float64") for array in arrays.values())
        self._layers = [recurrent[start : start + 3] for start in range(0, len(recurrent), 3)]
        self._states = self._zeros(STREAMS)
        self._answers = np.empty((0, STREAMS, len(self._kernel) if self.classes else OUTPUTS))
        self._best: dict[int, np.ndarray] = {}
        self.state_bytes = 4 * sum(state.shape[1] for state in self._states)

    @cached_property
    def bundle(self) -> Path:
        (folder := self.scratch / self.variant).mkdir()
        if VARIANTS[self.variant]:
            (folder / "model.toml").write_text(VARIANTS[self.variant])
        run_quietly(*convert_command(Path(shutil.copy(self.checkpoint, folder)), folder / "model"))
        return folder / "model"

    @cached_property
    def export(self) -> Path:
        """The ONNX file that Keras itself writes."""
        file = self.checkpoint.with_suffix(".onnx")
        if not file.exists():
            run_quietly(*export_command(self.checkpoint, file))
        return file

    @cached_property
    def bundle_of_export(self) -> Path:
        """Keras doesn't keep the name of the output, and every client asks for it."""
        model, folder = onnx.load(self.export), self.scratch / "export"
        model.graph.node.append(onnx.helper.make_node("Identity", [model.graph.output[0].name], ["y"]))
        model.graph.output[0].name = "y"
        folder.mkdir()
        onnx.save(model, folder / "export.onnx")
        run_quietly(*convert_command(folder / "export.onnx", folder / "model"))
        return folder / "model"

    def bundle_of_pytorch(self, form: str) -> Path:
        run_quietly(sys.executable, PROGRAMS / "pytorch_models.py", self.weights, form, self.scratch / form / "model")
        return self.scratch / form / "model"

    def answers(self, sessions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[..., OUTPUTS]: what each session gives on that step, counted from 0."""
        missing = range(len(self._answers), np.max(steps) + 1)
        if missing:
            further = [self._answer(step) for step in missing]
            self._answers = np.concatenate([self._answers, further])
        return self._answers[steps, sessions % STREAMS]

    def scores(self, states: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """[..., units] and [..., K] give [..., K]."""
        return np.einsum("...u,u...k->...k", states, self._kernel[:, classes]) + self._bias[classes]

    def best_scores(self, session: int, step: int) -> np.ndarray:
        """The TOP highest, from the highest down."""
        if step not in self._best:
            scores = self.answers(np.arange(STREAMS), np.array(step)) @ self._kernel + self._bias
            self._best[step] = np.sort(np.partition(scores, -TOP)[:, -TOP:])[:, ::-1]
        return self._best[step][session % STREAMS]

    def check_generated(self, who: str, tokens: list[int], among: int) -> None:
        """Each token after the first must be among the highest so many, given those before it."""
        states, table = self._zeros(1), FRAMES.reshape(-1, FEATURES)
        for token, following in pairwise(tokens):
            scores = self._advance(states, table[token][None])[0] @ self._kernel + self._bias
            if scores[following] < np.sort(scores)[-among] - TOLERANCE:
                raise AssertionError(f"{who} generated a token that it should not have")

    @cached_property
    def long_answer(self) -> np.ndarray:
        """What LONG_FRAMES of the first stream give."""
        file = keras_files() / f"{self.size}-{LONG_FRAMES}.npy"
        if not file.exists():
            states = self._zeros(1)
            for step in range(LONG_FRAMES):
                y = self._advance(states, FRAMES[:1, step % PERIOD])
            np.save(file, y[0])
        return np.load(file)

    def _answer(self, step: int) -> np.ndarray:
        if self.variant == "a window":
            states, steps = self._zeros(STREAMS), range(max(0, step + 1 - WINDOW), step + 1)
            return [self._advance(states, FRAMES[:, each % PERIOD]) for each in steps][-1]
        if not self.scalers:
            return self._advance(self._states, FRAMES[:, step % PERIOD])
        given, gives = self.scalers.values()
        y = self._advance(self._states, (FRAMES[:, step % PERIOD] - given["mean"]) / given["std"])
        return y * gives["std"] + gives["mean"]

    def _zeros(self, rows: int) -> list[np.ndarray]:
        return [np.zeros((rows, len(recurrent))) for _, recurrent, _ in self._layers]

    def _advance(self, states: list[np.ndarray], x: np.ndarray) -> np.ndarray:
        for (kernel, recurrent, bias), h in zip(self._layers, states, strict=True):
            units = h.shape[1]
            from_x, from_h = x @ kernel + bias[0], h @ recurrent + bias[1]
            gates = 1 / (1 + np.exp(-from_x[:, : 2 * units] - from_h[:, : 2 * units]))
            update, reset = gates[:, :units], gates[:, units:]
            h[:] = update * h + (1 - update) * np.tanh(from_x[:, 2 * units :] + reset * from_h[:, 2 * units :])
            x = h
        return x.copy() if self.classes else x @ self._kernel + self._bias
