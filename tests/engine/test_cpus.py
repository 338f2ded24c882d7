import pytest

from gruserve.engine.cpus import allowed_cpus, threads_for

V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def version_1(quota_us, folder="cpu,cpuacct"):
    return {f"{folder}/cpu.cfs_quota_us": str(quota_us), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture(autouse=True)
def sixteen_cpus(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)


@pytest.mark.parametrize(
    ("membership", "mount", "files", "cpus"),
    [
        ("0::/", V2, {"cpu.max": "400000 100000"}, 4),
        ("0::/", V2, {"cpu.max": "max 100000"}, 16),
        ("0::/", V2, {"cpu.max": "250000 100000"}, 2),
        ("0::/", V2, {"cpu.max": "20000 100000"}, 1),
        ("0::/", V2, {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/a:b", V2, {"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "800000 100000"}, 3),
        ("0::/pod/mine", V2, {"pod/other/cpu.max": "100000 100000"}, 16),
        ("3:cpu,cpuacct:/docker/1f", V1.format("/docker/1f"), version_1(200000), 2),
        ("4:cpuset:/\n3:cpu,cpuacct:/job", V1.format("/"), version_1(500000, "cpu,cpuacct/job"), 5),
        ("3:cpu,cpuacct:/", V1.format("/"), version_1(-1), 16),
    ],
)
def test_the_tightest_of_affinity_and_quotas_counts(tmp_path, membership, mount, files, cpus):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership, "proc/self/mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert allowed_cpus(tmp_path) == cpus


def test_without_cgroups_the_affinity_counts(tmp_path):
    assert allowed_cpus(tmp_path) == 16


@pytest.mark.parametrize(("weights", "cpus", "threads"), [(160_000, 16, 1), (2_400_000, 16, 4), (2_400_000, 2, 1)])
def test_only_a_large_model_gets_more_threads_and_one_cpu_stays_free(weights, cpus, threads):
    assert threads_for(weights, cpus) == threads
