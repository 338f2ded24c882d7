"""Runs a bundle's graph: with onnxruntime on a CPU or a GPU, or with TensorFlow where ONNX can't express it."""

import logging
import mmap
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gruserve.bundle import CUDA_GRAPH, ONNX_GRAPH, SAVED_MODEL, STEP_GRAPH, Array, Bundle, Layer
from gruserve.bundle.laws import Run
from gruserve.engine.binding import BoundSession
from gruserve.engine.cpus import threads_for
from gruserve.engine.device import CPU, CUDA_PROVIDER, RECURRENT_OPS, Device, open_session
from gruserve.errors import BadInput, GruserveError, Overloaded, Refusal

OUT_OF_MEMORY = re.compile(r"bad_alloc|failed to allocate|out of memory|OOM when allocating|ALLOC_FAILED", re.I)
DEVICE_FAULT = re.compile(r"(CUDA|CUDNN|CUDNN_FE|CUBLAS|CUFFT) (failure|error)|CUDNN.Frontend", re.I)
# Where cuDNN is told the lengths of a request's rows.
WRONG_LENGTHS = re.compile(r"BAD_PARAM.*expr=cudnnSetRNNDataDescriptor")
NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ (std::cond.*?\] )?|; hostname=.*?line=\d+")

log = logging.getLogger("gruserve.engine")


@dataclass(frozen=True)
class Runner:
    """`placement` says where each layer really runs."""

    run: Run
    device: Device
    placement: dict[str, str]
    open_one_frame: Callable[[], Run] | None = None


def open_runner(bundle: Bundle, device: Device, cpus: int) -> Runner:
    manifest = bundle.manifest
    on_cpu = {layer.name: str(CPU) for layer in manifest.layers}
    if manifest.runtime == "savedmodel":
        return Runner(_open_saved_model(bundle), CPU, on_cpu)
    file = bundle.folder / (CUDA_GRAPH if manifest.cuda_graph and device.gpu is not None else ONNX_GRAPH)
    if not file.is_file():
        raise FileNotFoundError(f"it has no {file.name}")
    lookups = None
    if _may_look_up(file):
        from gruserve.engine.lookups import Lookups

        lookups = Lookups(file, manifest.signature)
        if lookups.unchecked and device.gpu is not None:
            log.warning("a GPU would not refuse ids that are out of range at %s", ", ".join(lookups.unchecked))
            return open_runner(bundle, CPU, cpus)
    threads, signature = threads_for(manifest.weights_per_frame, cpus), manifest.signature

    def guarded(run: Run) -> Run:
        return lookups.guard(run) if lookups else run

    def open_on_cpu(graph: Path) -> Run:
        # The public `run` repeats, in Python, checks that the native one makes anyway: a fifth of a lone step.
        return guarded(partial(_run_natively, open_session(str(graph), CPU, threads)._sess.run, signature.gives))

    if device.gpu is None:
        one_frame = bundle.folder / STEP_GRAPH
        return Runner(
            open_on_cpu(file), device, on_cpu, partial(open_on_cpu, one_frame) if one_frame.exists() else None
        )
    session = open_session(str(file), device, threads)
    placement = place_layers(manifest.layers, session.get_provider_graph_assignment_info(), device)
    return Runner(guarded(BoundSession(session, signature, device).run), device, placement)


def place_layers(layers: Iterable[Layer], assignments: Iterable[Any], device: Device) -> dict[str, str]:
    """A layer is on the GPU only if all of its recurrence is. One whose nodes can't be told apart answers for all.

    Without recurrence, one node there is enough: arithmetic on shapes is always left to the CPU.
    """
    nodes = [(node, part.ep_name == CUDA_PROVIDER) for part in assignments for node in part.get_nodes()]
    recurrent = [(node, on_gpu) for node, on_gpu in nodes if node.op_type in RECURRENT_OPS]
    placement = {}
    for layer in layers:
        among = recurrent if layer.recurrent else nodes
        own = [on_gpu for node, on_gpu in among if f"{node.name}/".startswith(f"{layer.name}/")]
        is_there = all(own or [on_gpu for _, on_gpu in recurrent]) if layer.recurrent else any(own or [True])
        placement[layer.name] = str(device if is_there else CPU)
    return placement


def explain_failure(model_name: str, error: Exception) -> GruserveError:
    """The graph ran its probes, so a failure that is not the machine's comes from the input."""
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return Overloaded(f"model {model_name!r} ran out of memory; send less at a time, or try again")
    if DEVICE_FAULT.search(str(error)) and not WRONG_LENGTHS.search(str(error)):
        return GruserveError(f"the GPU failed while running model {model_name!r}: {brief(error)}")
    return BadInput(f"model {model_name!r} can't run on this input ({brief(error)}); check its lengths and values")


def brief(error: Exception) -> str:
    """A runtime's message, without its codes and the places in its own source."""
    return " ".join(NOISE.sub("", str(error)).split())[:400] or type(error).__name__


def _may_look_up(file: Path) -> bool:
    """Spares most graphs the import of onnx, and a second reading."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(word) >= 0 for word in (b"Gather", b"Scatter"))


def _run_natively(run: Callable[..., list[Array]], names: list[str], feeds: dict[str, Array]) -> list[Array]:
    return run(names, feeds, None)


def _open_saved_model(bundle: Bundle) -> Run:
    if find_spec("tensorflow") is None:
        raise Refusal(
            f"{bundle.folder} holds a model that ONNX can't express, and serving it needs the tensorflow extra; "
            'in a checkout of gruserve, run: pip install ".[tensorflow]"'
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    # Left alone, TensorFlow would take all of a GPU's memory from onnxruntime.
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    loaded = tf.saved_model.load(str(bundle.folder / SAVED_MODEL))
    names = bundle.manifest.signature.gives

    def run(feeds: dict[str, Array]) -> list[Array]:
        results = loaded.signatures["serving_default"](**{name: tf.constant(feed) for name, feed in feeds.items()})
        return [results[name].numpy() for name in names]

    return run
