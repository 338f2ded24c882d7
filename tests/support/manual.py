"""Runs the code blocks of a page in their order, as a reader would."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from gruserve.cli import main
from tests.support.paths import ROOT
from tests.support.servers import free_port, serving_apart


def follow_page(page, **names):
    """In the current folder. Gives the names that the page's Python left, and the replies that curl printed."""
    address, replies, here = "127.0.0.1:8000", [], Path.cwd()
    grpc_port = str(free_port())
    variables = {"GRUSERVE_BUNDLE_DIR": str(here / "cache" / "gruserve" / "bundles")}
    with ExitStack() as servers:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
            first_address = address
            block = re.sub(r"(127\.0\.0\.1|localhost):8000", address, block).replace("8001", grpc_port)
            if language == "toml":
                Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
            elif language == "python":
                # In a thread, since another test's event loop may be running in this one.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(exec, block, names).result()
            for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
                line = line.replace("python run.py serve", "gruserve serve models").replace(first_address, address)
                match shlex.split(line, comments=True):
                    case ["python", "run.py", "test"]:
                        pass  # That is how this is run.
                    case ["gruserve", "serve", *arguments]:
                        server = servers.enter_context(serving_apart(*arguments, log=here / "log", env=variables))
                        address = f"127.0.0.1:{server.port}"
                    case ["gruserve", *arguments]:
                        assert main(arguments) == 0
                    case words:
                        replies.append(json.loads(subprocess.run(words, capture_output=True, check=True).stdout))
    return names, replies
