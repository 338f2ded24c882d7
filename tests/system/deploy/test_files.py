"""The Dockerfile, the pins, the compose files and the manifests: valid, and in agreement with each other."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from functools import cache
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gruserve.sessions.stores.redis.address import read_address
from gruserve.settings import Settings
from tests.support.paths import ROOT
from tests.system.deploy.processes import DEPLOY, SERVICES, program

DOCKERFILE = (ROOT / "Dockerfile").read_text()
TARGETS = re.findall(r"^FROM runtime AS (\S+)", DOCKERFILE, re.MULTILINE)
DRAIN_S = Settings.model_fields["shutdown_timeout"].default
KUBERNETES = "1.33"


def output_of(*command):
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def compose(folder, *files, settings=None):
    """From a copy, since the real folder may have a .env."""
    for file in files:
        shutil.copy(DEPLOY / file, folder)
    if settings is not None:
        (folder / ".env").write_text(settings)
    plugin = shutil.which("docker") and not subprocess.run(["docker", "compose"], capture_output=True).returncode
    command = ["docker", "compose"] if plugin else [program("docker-compose")]
    command += [f"--file={folder / file}" for file in files]
    text = output_of(*command, "--profile=*", "config", "--format=json")
    return json.loads(text.replace(str(folder), str(DEPLOY)).replace(str(folder.parent), str(ROOT)))["services"]


@cache
def manifests(folder):
    command = ["kubectl", "kustomize"] if shutil.which("kubectl") else [program("kustomize"), "build"]
    found = yaml.safe_load_all(output_of(*command, DEPLOY / "kubernetes" / folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def assert_are_settings(variables):
    assert {name.removeprefix("GRUSERVE_").lower() for name in variables} <= set(Settings.model_fields)


def published(services):
    ports = [(name, port) for name, service in services.items() for port in service.get("ports", ())]
    return [(name, port["host_ip"], port["published"]) for name, port in ports]


def test_the_dockerfile_copies_what_exists_and_is_not_ignored():
    sources = [word for line in re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M) for word in line.split()]
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert sources
    for source in sources:
        assert (ROOT / source).exists()
        assert any(Path(source).is_relative_to(path) for path in let_in), source
    assert TARGETS[-1] == "cpu"
    assert_are_settings(re.findall(r"GRUSERVE_\w+", DOCKERFILE))


@pytest.mark.parametrize(("target", "extras"), [("cpu", []), ("gpu", ["gpu"]), ("convert", ["tensorflow", "torch"])])
def test_the_pins_satisfy_the_project(target, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (DEPLOY / f"requirements/{target}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    # The markers give plain onnxruntime to machines that have no GPU wheel.
    machine = {"sys_platform": "linux", "platform_machine": "x86_64" if target == "gpu" else "aarch64"}
    wanted = project["dependencies"] + [
        line for extra in [*extras, "grpc"] for line in project["optional-dependencies"][extra]
    ]
    for need in map(Requirement, wanted):
        if need.marker is None or need.marker.evaluate(machine):
            pin = pins.get(canonicalize_name(need.name))
            assert pin and pin in need.specifier, f"{need} is pinned to {pin}; run deploy/pin"
    assert len(pins.keys() & {"onnxruntime", "onnxruntime-gpu"}) == 1


@pytest.mark.parametrize(("overlays", "target"), [([], "cpu"), (["compose.gpu.yaml"], "gpu")])
def test_compose_files_are_valid_and_name_what_exists(tmp_path, overlays, target):
    services = compose(tmp_path, "compose.yaml", *overlays)
    server = services["gruserve"]
    assert Path(server["build"]["context"], server["build"]["dockerfile"]) == ROOT / "Dockerfile"
    assert server["build"]["target"] == target and target in TARGETS
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert len(mounts) == 7 + len(overlays)
    assert all(Path(mount["source"]).exists() for mount in mounts), mounts
    assert [(host, port) for _, host, port in published(services)] == [
        ("127.0.0.1", p) for p in ("3000", "8000", "8001")
    ]
    assert sum(service.get("deploy", {}).get("replicas", 0) for service in services.values()) == 2
    assert int(server["stop_grace_period"].removesuffix("s")) > DRAIN_S
    assert_are_settings(server["environment"])


def test_each_replica_has_a_gpu_of_its_own_and_is_otherwise_the_same(tmp_path):
    services = compose(tmp_path, "compose.yaml", "compose.gpu.yaml")
    first, second = services["gruserve"], services["gruserve-gpu-1"]
    for number, service in enumerate([first, second]):
        deploy = service.pop("deploy")
        [device] = deploy["resources"]["reservations"]["devices"]
        assert (deploy["replicas"], device["device_ids"]) == (1, [str(number)])
    assert second["networks"]["default"].pop("aliases") == ["gruserve"]
    assert second.pop("networks").keys() == first.pop("networks").keys()
    assert second == first | {"profiles": ["second-gpu"]}


def test_the_gpu_image_looks_for_the_driver_where_gke_mounts_it():
    stage = DOCKERFILE.partition("FROM runtime AS gpu")[2].partition("FROM")[0]
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", stage)[1].split(":")


def test_replicas_with_a_gpu_scale_on_a_metric_that_the_server_has(server):
    [metric] = manifests("gpu")["HorizontalPodAutoscaler", "gruserve"]["spec"]["metrics"]
    assert f"\n{metric['pods']['metric']['name']} " in server.ok("GET", "/metrics").decode()


def test_an_env_file_sets_keys_models_port_and_other_settings(tmp_path):
    settings = "GRUSERVE_API_KEYS=a,b\nMODELS_DIR=/srv/models\nPUBLISH_PORT=9000\nGRUSERVE_MAX_ROWS=7\nGRUSERVE_PORT=1"
    services = compose(tmp_path, "compose.yaml", settings=settings)
    variables = services["gruserve"]["environment"]
    assert variables["GRUSERVE_API_KEYS"] == services["prometheus"]["environment"]["GRUSERVE_API_KEYS"] == "a,b"
    assert (variables["GRUSERVE_MAX_ROWS"], variables["GRUSERVE_PORT"]) == ("7", "8000")
    assert services["gruserve"]["volumes"][0]["source"] == "/srv/models"
    assert ("proxy", "127.0.0.1", "9000") in published(services)


def test_the_example_env_file_holds_the_defaults(tmp_path):
    plain = compose(tmp_path, "compose.yaml")
    example = compose(tmp_path, "compose.yaml", settings=(DEPLOY / ".env.example").read_text())
    added = example["gruserve"].pop("environment").items() - plain["gruserve"].pop("environment").items()
    assert example == plain
    for name, value in added:
        if name.startswith("GRUSERVE_"):
            assert value == str(Settings.model_fields[name.removeprefix("GRUSERVE_").lower()].default)


@pytest.mark.parametrize("folder", [".", "gpu", "ha"])
def test_manifests_are_valid_and_name_what_exists(folder):
    found = manifests(folder)
    for manifest in found.values():
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)
    template = found["Deployment", "gruserve"]["spec"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    [server] = pod["containers"]
    assert server["image"] == ("gruserve:gpu" if folder == "gpu" else "gruserve:cpu")
    assert ("nvidia.com/gpu" in server["resources"]["limits"]) == (folder == "gpu")
    assert found["Service", "gruserve"]["spec"]["selector"] == labels
    assert found["PodDisruptionBudget", "gruserve"]["spec"]["selector"]["matchLabels"] == labels
    scaled = found["HorizontalPodAutoscaler", "gruserve"]["spec"]["scaleTargetRef"]
    assert (scaled["kind"], scaled["name"]) in found
    claims = [volume["persistentVolumeClaim"] for volume in pod["volumes"] if "emptyDir" not in volume]
    assert all(("PersistentVolumeClaim", claim["claimName"]) in found for claim in claims)
    variables = found["ConfigMap", server["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert_are_settings(variables)
    assert ("Service", re.search(r"([\w-]+)(:\d+)?/\w+$", variables["GRUSERVE_STORE"])[1]) in found
    assert f"USER {pod['securityContext']['runAsUser']}:" in DOCKERFILE
    assert pod["terminationGracePeriodSeconds"] > int(server["lifecycle"]["preStop"]["exec"]["command"][1]) + DRAIN_S


def test_the_cluster_has_the_store_that_the_fault_run_tests():
    [store] = manifests(".")["StatefulSet", "gruserve-store"]["spec"]["template"]["spec"]["containers"]
    assert (store["image"], store["command"]) == (SERVICES["store"]["image"], SERVICES["store"]["command"])
    options = dict(zip(store["command"][1::2], store["command"][2::2], strict=True))
    assert (options["--appendonly"], options["--maxmemory-policy"]) == ("yes", "noeviction")


def test_the_highly_available_variants_run_the_script_that_the_fault_run_tests(tmp_path):
    services, options = compose(tmp_path, "compose.yaml", "compose.ha.yaml"), SERVICES["store"]["command"][1:]
    members = {name: service for name, service in services.items() if "ROLE" in service.get("environment", {})}
    sentinels = [name for name, service in members.items() if service["environment"]["ROLE"] == "sentinel"]
    assert [host for host, _ in read_address(services["gruserve"]["environment"]["GRUSERVE_STORE"]).hosts] == sentinels
    volumes = set()
    for name, service in members.items():
        mounts = {mount["target"]: mount["source"] for mount in service["volumes"]}
        assert mounts["/start.sh"] == str(DEPLOY / "kubernetes/ha/start.sh") and service["command"][1:] == options
        assert (service["environment"]["SELF"], service["environment"]["SENTINELS"].split()) == (name, sentinels)
        volumes.add(mounts["/data"])
    assert len(volumes) == 6
    store, sentinel = manifests("ha")["StatefulSet", "gruserve-store"]["spec"]["template"]["spec"]["containers"]
    assert store["command"] == ["sh", "/script/start.sh", "store", *options] and sentinel["command"][2] == "sentinel"


def test_promtool_accepts_the_alerts_and_the_dashboard_and_the_server_has_their_metrics(server, tmp_path):
    panels = json.loads((DEPLOY / "grafana/gruserve.json").read_text())["panels"]
    rules = [{"record": f"panel:{panel['id']}", "expr": panel["targets"][0]["expr"]} for panel in panels]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool, metrics = program("promtool"), server.ok("GET", "/metrics").decode()
    output_of(promtool, "check", "rules", DEPLOY / "alerts.yml", tmp_path / "panels.yml")
    output_of(promtool, "check", "config", "--syntax-only", DEPLOY / "prometheus.yml")
    for name in re.findall(r"(?:gruserve|process)_\w+", str(rules) + (DEPLOY / "alerts.yml").read_text()):
        assert f"# TYPE {re.sub('_(bucket|sum|count)$', '', name)} " in metrics
