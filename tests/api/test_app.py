import re
from contextlib import asynccontextmanager

import pytest
import uvicorn
from fastapi import FastAPI

from gruserve.api.app import create_app
from gruserve.cli import main
from gruserve.settings import Settings, flag_of, read_settings
from tests.support.bundles import version
from tests.support.servers import Client, assert_close, eventually, read_reply, running
from tests.support.wire import frame_of, open_socket
from tests.support.zoo import frames, gru

X = frames(1, 4)[0]


def test_a_model_lists_its_tensors(server):
    model = server.ok("GET", "/models/gru")
    assert model in server.ok("GET", "/models")
    assert (model["version"], model["streams"], model["device"]) == (version(0), True, "cpu")
    assert model["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", "time", 3]}]
    assert model["state"] == [{"name": "h", "dtype": "float32", "shape": ["batch", 4]}]
    assert server.ok("GET", "/models/ahead")["streams"] is False
    assert server.call("GET", "/models/absent").problem == (404, "unknown_model")


def test_a_wrong_route_or_method_is_a_problem_too(server):
    assert server.call("GET", "/absent").problem == (404, "unknown_route")
    assert server.call("GET", "/predict").problem == (405, "wrong_method")


def test_every_example_in_the_docs_works(server):
    paths = server.ok("GET", "/openapi.json")["paths"]
    tried = 0
    for model in server.ok("GET", "/models"):
        for path, methods in paths.items():
            for method, operation in methods.items():
                examples = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
                if example := examples.get("examples", {}).get(model["name"]):
                    values = {p["name"]: p["examples"][model["name"]]["value"] for p in operation.get("parameters", ())}
                    server.ok(method.upper(), path.format(**values), example["value"])
                    tried += 1
        server.ok("DELETE", f"/sessions/example-{model['name']}")
    assert tried == 5 * len(server.ok("GET", "/models"))


def test_the_docs_load_only_from_the_server(server):
    links = re.findall(r'(?:src|href)="([^"]+)"', server.ok("GET", "/docs").decode())
    assert len(links) == 3
    assert all(server.ok("GET", f"/{link}") for link in links)


def test_metrics_count_requests_on_every_path(server):
    name = 'gruserve_requests_total{route="/sessions/{id}/steps",status="%d"}'
    before = [server.metric(name % status) for status in (200, 422)]
    session = server.session()
    for headers in {}, {"Connection": "close"}:
        server.post(session + "/steps", {"inputs": X}, headers)
        server.post(session + "/steps", {}, headers)
    assert [server.metric(name % status) for status in (200, 422)] == [count + 2 for count in before]
    assert session.encode() not in server.ok("GET", "/metrics")


def test_the_app_can_be_mounted_in_another(zoo, tmp_path):
    inner = create_app(Settings(paths=[zoo / "gru"], device="cpu", bundle_dir=tmp_path, api_keys=["key"]))

    @asynccontextmanager
    async def lifespan(app):
        async with inner.router.lifespan_context(inner):
            yield

    outer = FastAPI(lifespan=lifespan)
    outer.mount("/gru", inner)
    with running(uvicorn.Config(outer, log_config=None, ws="websockets-sansio")) as port:
        assert [Client(port).call("GET", path).status for path in ("/gru/health/live", "/gru/models")] == [200, 401]
        client = Client(port, {"Authorization": "Bearer key"})
        session = "/gru/sessions/" + client.ok("POST", "/gru/sessions")["id"]
        client.step(session, X[:2])
        with client.socket(session + "/stream") as socket:
            socket.send(X[2:].tobytes())
            assert_close(read_reply(socket.recv())[1], gru(X)[2:])
        session = "/gru/sessions/" + client.ok("POST", "/gru/sessions")["id"]
        with open_socket(client, session + "/stream", "authorization: Bearer key") as socket:
            socket.sendall(frame_of(X.tobytes()) * 10 + frame_of(b"", 0x88))
            eventually(lambda: client.ok("GET", session)["step"] == 10)


def test_a_flag_overrides_its_variable(monkeypatch):
    for name, value in {
        "IDLE_TIMEOUT": "1.5",
        "MAX_SESSIONS": "7",
        "PORT": "tcp://10.0.0.1:80",
        "API_KEYS": "",
    }.items():
        monkeypatch.setenv(f"GRUSERVE_{name}", value)
    settings = read_settings(max_sessions="9")
    assert (settings.idle_timeout, settings.max_sessions, settings.port, settings.api_keys) == (1.5, 9, 8000, ())
    assert settings.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("words", "variables", "said"),
    [
        (["--workers", "2"], {}, "redis://"),
        (["--store", "mysql://user:secret@host"], {}, "--store"),
        (["--store", "redis://127.0.0.1:1", "--state-dir", "x"], {}, "--state-dir"),
        (["--idle-timeout", "0"], {}, "--idle-timeout"),
        (["--idle-timeout", "nan"], {}, "--idle-timeout"),
        (["--max-held-bytes", "1000000"], {}, "twice --max-body-bytes"),
        (["--device", "tpu"], {}, "cuda:N"),
        (["--allowed-origins", "example.com"], {}, "https://"),
        ([], {"GRUSERVE_MAX_SESSIONS": "many"}, "GRUSERVE_MAX_SESSIONS"),
        ([], {"GRUSERVE_API_KEYS": " , "}, "GRUSERVE_API_KEYS"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_by_name(monkeypatch, capsys, words, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", "anything", *words]) == 2
    message = capsys.readouterr().err
    assert said in message
    assert "secret" not in message


def test_the_manual_lists_every_setting(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "settings.md").read_text()
    names = [name for name in Settings.model_fields if name not in ("paths", "api_keys", "key_history")]
    assert [name for name in names if f"`{flag_of(name)}" not in manual] == []
