"""A bundle that has been loaded on a device, and has given the right answers there."""

import logging
from dataclasses import replace
from pathlib import Path

from gruserve import fatal
from gruserve.bundle import Array, Bundle, open_bundle
from gruserve.bundle.consistency import check_manifest
from gruserve.bundle.laws import zero_state
from gruserve.engine.costs import estimate_on_cpu, measure_on_gpu, resized, time_run
from gruserve.engine.cpus import allowed_cpus
from gruserve.engine.device import CPU, Device
from gruserve.engine.gaps import filling
from gruserve.engine.one_frame import with_one_frame_graph
from gruserve.engine.probes import Probe, read_probe, replay
from gruserve.engine.runner import Runner, brief, explain_failure, open_runner
from gruserve.errors import BadInput, Overloaded, Refusal

TRIAL_ROWS = 32

log = logging.getLogger("gruserve.engine")


class Model:
    """Holds no state of a stream, and may run in several threads at once."""

    def __init__(self, name: str, bundle: Bundle, runner: Runner, probe: Probe) -> None:
        self.name = name
        self.folder = bundle.folder
        run = with_one_frame_graph(runner, probe, bundle.manifest)
        self.manifest, self._run = filling(bundle.manifest, run)
        self.version = bundle.manifest.version
        self.signature = self.manifest.signature
        self.device = str(runner.device)
        self.placement = runner.placement
        self._input_names = [tensor.name for tensor in self.signature.inputs]
        self.probe = replace(probe, feeds=self.zero_state(probe.rows) | probe.feeds)
        if runner.device.gpu is None:
            self.costs = estimate_on_cpu(runner.run, probe, self.manifest)
        else:
            self.costs = measure_on_gpu(runner.run, probe, bundle.manifest.signature)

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
        except BadInput:
            raise
        except Exception as error:  # The runtimes' errors share no other base.
            if self.device != str(CPU):
                self._check_gpu()
            raise explain_failure(self.name, error) from error

    def zero_state(self, rows: int) -> dict[str, Array]:
        return zero_state(self.signature, rows)

    def seconds(self, rows: int, frames: int) -> float:
        """A rough estimate of how long a run takes."""
        return self.costs.seconds(rows, frames)

    def time(self, rows: int, frames: int) -> float:
        """How many seconds a run of this size takes now. A length that the model fixes stays as it is."""
        return time_run(self.run, self.probe, resized(self.probe, self.signature, rows, frames))

    def _check_gpu(self) -> None:
        """Some of CUDA's errors last until the process ends. Their codes don't say which, but the probes do."""
        try:
            self._run(self.probe.feeds)
        except Exception as error:
            if not isinstance(explain_failure(self.name, error), Overloaded):
                fatal.stop_server(f"{self.device} has failed for good: {brief(error)}")
                raise Overloaded(f"{self.device} has failed until a restart; nothing was applied") from error


def load_model(name: str, folder: Path, device: Device = CPU, cpus: int | None = None) -> Model:
    bundle = open_bundle(folder)
    cpus = cpus or allowed_cpus()
    try:
        model = _load(name, bundle, device, cpus)
        if device.required or model.device == str(CPU):
            return model
        return quicker_of(model, _load(name, bundle, CPU, cpus))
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


def quicker_of(on_gpu: Model, on_cpu: Model) -> Model:
    """By a trial that lies between a step and a prediction."""
    rows, frames = TRIAL_ROWS, on_gpu.probe.frames
    gpu_s, cpu_s = on_gpu.time(rows, frames), on_cpu.time(rows, frames)
    if gpu_s <= cpu_s:
        return on_gpu
    log.warning(
        "model %r stays on the CPU, since it is slower on %s: %d rows of %d frames took %.3g ms there, against %.3g ms",
        *(on_gpu.name, on_gpu.device, rows, frames, 1e3 * gpu_s, 1e3 * cpu_s),
        extra={"model": on_gpu.name},
    )
    return on_cpu


def _load(name: str, bundle: Bundle, device: Device, cpus: int) -> Model:
    check_manifest(bundle.manifest)
    probe = read_probe(bundle)
    runner = open_runner(bundle, device, cpus)
    replay(probe, runner.run, bundle.manifest.signature, bundle.manifest.tolerance)
    left_behind = [layer for layer, place in runner.placement.items() if place != str(device)]
    if left_behind or runner.device != device:
        part = ", ".join(left_behind) if runner.device == device else "its graph"
        log.warning("model %r runs %s on the CPU, not on %s", name, part, device, extra={"model": name})
    return Model(name, bundle, runner, probe)
