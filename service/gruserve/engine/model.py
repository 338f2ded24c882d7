"""A bundle that has been loaded on a device, and has given the right answers there."""

import logging
import time
from pathlib import Path

from gruserve.bundle import Array, Bundle, open_bundle
from gruserve.bundle.consistency import check_manifest
from gruserve.bundle.laws import zero_state
from gruserve.engine.cpus import allowed_cpus
from gruserve.engine.device import CPU, Device
from gruserve.engine.probes import Probe, read_probe, replay
from gruserve.engine.runner import Runner, brief, explain_failure, open_runner
from gruserve.errors import BadInput, Refusal

CALL_S = {"onnx": 20e-6, "savedmodel": 1e-3}
FRAME_S = {"onnx": 0.5e-6, "savedmodel": 100e-6}
WEIGHT_S = 3e-11
# Reading the weights for a frame costs as much as multiplying this many rows by them.
WEIGHT_READ_ROWS = 2

log = logging.getLogger("gruserve.engine")


class Model:
    """Holds no state of a stream, and may run in several threads at once."""

    def __init__(self, name: str, bundle: Bundle, runner: Runner, probe: Probe) -> None:
        self.name = name
        self.folder = bundle.folder
        self.manifest = bundle.manifest
        self.version = bundle.manifest.version
        self.signature = bundle.manifest.signature
        self.device = str(runner.device)
        self.placement = runner.placement
        self._run = runner.run
        self._input_names = [tensor.name for tensor in self.signature.inputs]
        self._call_s = CALL_S[self.manifest.runtime]
        self._frame_s = FRAME_S[self.manifest.runtime]
        self._row_frame_s = WEIGHT_S * self.manifest.weights_per_frame
        self._calibrate(probe)

    def run(self, feeds: dict[str, Array]) -> list[Array]:
        """From the tensors of `signature.takes` to those of `signature.gives`, in that order. Values are trusted."""
        for name in self._input_names:
            # onnxruntime would abort the process.
            if not feeds[name].size:
                raise BadInput(
                    f"input {name!r} is empty, with shape {list(feeds[name].shape)}; send at least one frame"
                )
        try:
            return self._run(feeds)
        except Exception as error:  # The runtimes' errors share no other base.
            raise explain_failure(self.name, error) from error

    def zero_state(self, rows: int) -> dict[str, Array]:
        return zero_state(self.signature, rows)

    def seconds(self, rows: int, frames: int) -> float:
        """A rough estimate of how long a run takes on one CPU."""
        return self._call_s + frames * (self._frame_s + (rows + WEIGHT_READ_ROWS) * self._row_frame_s)

    def _calibrate(self, probe: Probe) -> None:
        """Weights understate the work of a convolution, a scan or an inner sequence; the probes' CPU time shows it."""
        start_s = time.thread_time()
        self._run(probe.feeds)
        # Halved, because a second run is still a cold one.
        unexplained_s = (time.thread_time() - start_s) / 2 - self.seconds(probe.rows, probe.frames)
        self._row_frame_s += max(0.0, unexplained_s) / (probe.frames * (probe.rows + WEIGHT_READ_ROWS))


def load_model(name: str, folder: Path, device: Device = CPU, cpus: int | None = None) -> Model:
    bundle = open_bundle(folder)
    cpus = cpus or allowed_cpus()
    try:
        return _load(name, bundle, device, cpus)
    except Refusal:
        raise
    except Exception as error:  # A damaged file fails in NumPy, zipfile or a runtime, each in its own way.
        if device.gpu is None:
            raise Refusal(f"bundle {folder} is damaged: {brief(error)}; copy or convert it again") from error
        model = load_model(name, folder, CPU, cpus)
        problem = f"bundle {folder} works on the CPU but not on {device}: {brief(error)}"
        if device.required:
            raise Refusal(f"{problem}; serve it with --device cpu") from error
        log.warning("%s; it runs on the CPU", problem, extra={"model": name})
        return model


def _load(name: str, bundle: Bundle, device: Device, cpus: int) -> Model:
    check_manifest(bundle.manifest)
    probe = read_probe(bundle)
    runner = open_runner(bundle, device, cpus)
    replay(probe, runner.run, bundle.manifest.signature, bundle.manifest.tolerance)
    left_behind = [layer for layer, place in runner.placement.items() if place != str(device)]
    if left_behind or runner.device != device:
        part = ", ".join(left_behind) or "its graph"
        log.warning("model %r runs %s on the CPU, not on %s", name, part, device, extra={"model": name})
    return Model(name, bundle, runner, probe)
