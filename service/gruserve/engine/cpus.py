"""How many CPUs this process may really use, and how many threads a model is worth."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Below this, waking another thread for every frame costs more than it saves.
WEIGHTS_PER_THREAD = 500_000


def allowed_cpus(root: Path = Path("/")) -> int:
    """The affinity mask, cut down to the tightest cgroup quota. A part of a CPU is left out, to avoid throttling."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (_quota(folder) for folder in _cgroup_folders(root))
    return max(1, int(min([cpus, *(quota for quota in quotas if quota is not None)])))


def threads_for(weights_per_frame: int, cpus: int) -> int:
    """One CPU is left to the event loop: a run's threads wait for each other, busily, at every frame."""
    return max(1, min(cpus - 1, weights_per_frame // WEIGHTS_PER_THREAD))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's CPU cgroups and all their visible ancestors, in both versions of the hierarchy."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        for _, _, _, top, mount_point, *_, kind, _, options in mounts:
            version_1 = kind == "cgroup" and "cpu" in options.split(",") and "cpu" in controllers.split(",")
            if version_1 or (kind == "cgroup2" and not controllers):
                path = PurePosixPath(group)
                inside = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
                for level in (inside, *inside.parents):
                    yield root / mount_point.lstrip("/") / level


def _quota(folder: Path) -> float | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota_us, period_us = (int(word) for file in files for word in (folder / file).read_text().split())
        except (OSError, ValueError):
            continue
        if quota_us > 0 and period_us > 0:
            return quota_us / period_us
    return None
