#!/usr/bin/env python3
"""Sets up an environment in this checkout, and then serves the demo model or runs the tests.

python run.py serve [OPTION...]    a plain install in .venv; options go to `gruserve serve`
python run.py test [OPTION...]     every extra and tool in .venv-test; options go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def environment(name: str, requirements: list[str]) -> Path:
    """Installs again only when pyproject.toml has changed. Gives the environment's folder of programs."""
    folder = ROOT / name
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    stamp, wanted = folder / "installed-from.toml", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing into {name}; this takes a few minutes, once.", flush=True)
        venv.create(folder, with_pip=True, clear=True)
        if subprocess.call([programs / "python", "-m", "pip", "install", "--quiet", *requirements], cwd=ROOT):
            sys.exit("The installation failed; pip has said why above.")
        stamp.write_bytes(wanted)
    return programs


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
        sys.exit("gruserve needs Python 3.11 or later.")
    import tomllib

    action, options = sys.argv[1:2], sys.argv[2:]
    if action == ["serve"]:
        programs = environment(".venv", ["--editable", "."])
        arguments = ["gruserve", "serve", "models", *options]
    elif action == ["test"]:
        tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["dev"]
        programs = environment(".venv-test", ["--editable", ".[grpc,tensorflow,torch]", *tools])
        arguments = ["pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadfile", *options]
    else:
        sys.exit(__doc__)
    os.chdir(ROOT)
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(programs / "python"), "-m", *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
