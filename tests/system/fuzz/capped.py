"""Tries seeded inputs in a process with caps on memory and time. Set GRUSERVE_TEST_MUTATIONS to try more."""

import os
import random
import resource
import signal
import subprocess
import sys
import traceback

from tests.support.paths import ROOT

MAX_CPU_S = 10


def too_slow(number, frame):
    raise KeyboardInterrupt(f"one input took more than {MAX_CPU_S} s of CPU")


def try_each(targets, count, max_bytes):
    """A target takes a generator of random numbers, and raises on a fault. Exits, with 1 if any did."""
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    signal.signal(signal.SIGPROF, too_slow)
    failures = set()
    for target in targets:
        for seed in range(int(os.environ.get("GRUSERVE_TEST_MUTATIONS", count))):
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            try:
                target(random.Random(seed))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (kind := (target.__name__, place.filename, place.lineno)) not in failures:
                    failures.add(kind)
                    print(f"{target.__name__}, seed {seed}:\n{traceback.format_exc(-3)[-2000:]}", file=sys.stderr)
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.exit(bool(failures))


def assert_finds_nothing(module):
    run = subprocess.run(
        [sys.executable, "-m", f"tests.system.fuzz.{module}"],
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
