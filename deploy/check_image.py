"""Builds a target of the Dockerfile with buildah on a stand-in base, runs it, and streams a session through it.

It needs no Docker engine and no image registry. Run it as root on Debian, with buildah and debootstrap, from a Python
3.11 environment that has gruserve and its dev group. Wheels are fetched by that Python's pip, outside the build.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from gruserve.client import Client

ROOT = Path(__file__).parents[1]
CASE = ROOT / "tests/support/checkpoints/tf23-rnn-grucell"
CPU_LIMIT_MB = 300
PATIENCE_S = 300
# For each target: what it must be able to do, beyond serving.
ABILITIES = {
    "cpu": "import gruserve, onnxruntime, importlib.util as u; assert not u.find_spec('tensorflow'); "
    "assert 'CUDAExecutionProvider' not in onnxruntime.get_available_providers()",
    "gpu": "import gruserve, onnxruntime, ctypes; onnxruntime.preload_dlls(); ctypes.CDLL('libcudnn.so.9'); "
    "assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()",
    "convert": "from gruserve import convert_checkpoint as convert; "
    "convert('/cases/keras341-subclassed-export/saved_model', '/tmp/a'); "
    "torch = '/cases/torch213-classifier/'; "
    "convert(torch + 'model.safetensors', '/tmp/b', architecture=torch + 'architecture.py:build')",
}


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"check_image: {problem}")


class Workshop:
    def __init__(self, scratch: Path, cache: Path) -> None:
        self.scratch, self.cache = scratch, cache
        os.environ["BUILDAH_ISOLATION"] = "chroot"
        places = ["--root", str(scratch / "storage"), "--runroot", str(scratch / "run")]
        self.buildah = ["buildah", "--storage-driver", "vfs", *places]

    def make_base(self) -> None:
        system = self.cache / "bookworm"
        if not system.exists():
            packages = "--include=python3,python3-venv,ca-certificates"
            run("debootstrap", "--variant=minbase", packages, "bookworm", self.scratch / "bookworm")
            shutil.move(self.scratch / "bookworm", system)
        container = run(*self.buildah, "from", "scratch")
        run(*self.buildah, "add", "--quiet", container, system, "/")
        variables = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
        run(*self.buildah, "config", *(f"--env={variable}" for variable in variables), container)
        run(*self.buildah, "commit", "--quiet", "--rm", "--format=docker", container, "stand-in")

    def build(self, target: str) -> None:
        wheels = self.cache / f"wheels-{target}"
        for name in ("build", target):
            pins = ROOT / f"deploy/requirements/{name}.txt"
            run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-r", pins, "-d", wheels)
        options = ["--pull-never", "--format=docker", "--build-arg=BASE=stand-in", f"--volume={wheels}:/wheels:ro"]
        choice = [] if target == "cpu" else [f"--target={target}"]
        run(*self.buildah, "build", *options, *choice, "--tag=built", ROOT)

    def open(self, image: str) -> tuple[str, Path]:
        container = run(*self.buildah, "from", "--pull-never", image)
        return container, Path(run(*self.buildah, "mount", container))

    def volume(self, name: str, files: Path) -> str:
        """As Docker makes a named volume: with the owner and mode of the folder that it covers."""
        run("cp", "-a", files / name, self.scratch / name)
        return f"--volume={self.scratch / name}:/{name}"


def size_mb(folder: Path) -> float:
    return int(run("du", "-sb", folder).split()[0]) / 1e6


def stream_a_session(port: int) -> None:
    golden = np.load(CASE / "golden.npz")
    with Client(f"http://127.0.0.1:{port}") as client:
        for websocket in (False, True):
            with client.session("model", websocket=websocket) as session:
                outputs = [session.step(frames).output for frames in np.split(golden["x0"][0], [1, 4])]
            np.testing.assert_allclose(np.concatenate(outputs), golden["y0"][0], atol=1e-5)


def check_serving(inside: list[str], config: dict, port: int) -> None:
    def is_healthy() -> bool:
        return not subprocess.run([*inside, *config["Healthcheck"]["Test"][1:]], capture_output=True).returncode

    require(not is_healthy(), "the health check passes with no server")
    with subprocess.Popen([*inside, *config["Entrypoint"], *config["Cmd"]]) as runner:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not is_healthy():
                require(runner.poll() is None and time.monotonic() < deadline, "the server never became healthy")
                time.sleep(1)
            stream_a_session(port)
            [server] = [child for child in psutil.Process(runner.pid).children(True) if child.name() == "gruserve"]
            require(server.uids().effective != 0, "the server runs as root")
            server.terminate()
            require(runner.wait(PATIENCE_S) == 0, "SIGTERM did not stop the server cleanly")
        finally:
            if runner.poll() is None:
                for child in psutil.Process(runner.pid).children(True):
                    child.kill()


def check(target: str, workshop: Workshop) -> float:
    workshop.make_base()
    workshop.build(target)
    container, files = workshop.open("built")
    added_mb = size_mb(files) - size_mb(workshop.open("stand-in")[1])
    require(target != "cpu" or added_mb < CPU_LIMIT_MB, f"the image is {added_mb:.0f} MB above its base")
    config = json.loads(run(*workshop.buildah, "inspect", "--type=image", "built"))["Docker"]["config"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The container shares this machine's network, so it must not listen on 0.0.0.0.
    options = ["--env=GRUSERVE_HOST=127.0.0.1", f"--env=GRUSERVE_PORT={port}", "--env=GRUSERVE_PATHS=/models/model.h5"]
    options += [f"--volume={CASE}:/models:ro", f"--volume={CASE.parent}:/cases:ro"]
    options += [workshop.volume(name, files) for name in ("bundles", "tmp")]
    inside = [*workshop.buildah, "run", *options, container, "--"]
    check_serving(inside, config, port)
    run(*inside, "python", "-c", ABILITIES[target])
    # buildah can't make the root read-only, so this shows that nothing would have been written there.
    written = run("find", files, "-uid", config["User"].partition(":")[0], "-type", "f")
    require(not written, f"it wrote outside its volumes: {written}")
    return added_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", choices=ABILITIES, default="cpu")
    parser.add_argument("--cache", type=Path, default=ROOT / "build/image", help="keeps the stand-in and the wheels")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # The image's user must be able to reach its files.
        Path(scratch).chmod(0o755)
        added_mb = check(options.target, Workshop(Path(scratch), options.cache.resolve()))
    print(f"{options.target}: {added_mb:.0f} MB above the base; it served, was healthy and stopped cleanly")


if __name__ == "__main__":
    main()
