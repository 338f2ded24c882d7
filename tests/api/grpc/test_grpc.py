"""With Triton's and TensorFlow Serving's own clients."""

import queue
import signal
import subprocess
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from gruserve.api.grpc import plain
from gruserve.cli import main
from gruserve.client import Client
from tests.support import zoo as models
from tests.support.servers import PATIENCE_S, assert_close, eventually, free_port, serving, serving_apart
from tests.system.deploy.processes import Process

X = models.frames(6, 9)
WANTED = np.stack([models.gru(row) for row in X])


@pytest.fixture(scope="module")
def server(zoo):
    with serving(zoo, grpc_port=0, max_body_bytes=2**20) as running:
        running.address = f"127.0.0.1:{running.context.grpc_door.port}"
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def tensors(**arrays):
    return [
        triton.InferInput(n, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x) for n, x in arrays.items()
    ]


@contextmanager
def streaming(client, **options):
    """Gives a function that waits for the next result, or error."""
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), **options)
    yield lambda: replies.get(timeout=PATIENCE_S)
    client.stop_stream()


def refused(code, cause, call, *arguments, **options):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        call(*arguments, **options)
    assert caught.value.status() == f"StatusCode.{code}"


def test_the_server_and_its_models_describe_themselves(client, server):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("gru", "1")
    assert not client.is_model_ready("gru", "2") and not client.is_model_ready("nothing")
    assert "sequence" in client.get_server_metadata().extensions
    assert list(client.get_model_metadata("gru").inputs[0].shape) == [-1, -1, 3]
    assert list(client.get_model_config("gru").config.output[0].dims) == [-1, 4]
    assert ("gru", "1", "READY") in [(m.name, m.version, m.state) for m in client.get_model_repository_index().models]
    refused("UNIMPLEMENTED", None, client.unload_model, "gru")
    with grpc.insecure_channel(server.address) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert len(services := list(reflected.get_services())) == 5
        assert all(reflected.FindFileContainingSymbol(name).service for name in services)


def test_inference_gives_the_models_numbers_and_its_refusals(client, server):
    result = client.infer("gru", tensors(x=X), request_id="mine")
    assert_close(result.as_numpy("y"), WANTED)
    assert result.get_response().id == "mine"
    best = client.infer("sensors", tensors(x=X[:1]), outputs=[triton.InferRequestedOutput("y", 1)]).as_numpy("y")
    assert best.shape == (1, 9, 1) and best[0, 0, 0].decode()[-1] in "nesw"
    texts = tensors(ids=np.array([b"good film"], object), gain=np.ones((1, 2)))
    assert_close(client.infer("words", texts).as_numpy("last"), models.tokens([[1, 3]], [[1, 1]])[1])
    refused("INVALID_ARGUMENT", "finite", client.infer, "gru", tensors(x=X * np.nan))
    refused("NOT_FOUND", "no model", client.infer, "nothing", tensors(x=X))
    refused("RESOURCE_EXHAUSTED", None, client.infer, "gru", tensors(x=np.zeros((1, 2**17, 3), "float32")))
    listed = {"name": "x", "datatype": "FP32", "shape": X.shape, "contents": {"fp32_contents": X.ravel()}}
    with grpc.insecure_channel(server.address) as channel:
        request = service_pb2.ModelInferRequest(model_name="gru", inputs=[listed])
        [raw] = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request).raw_output_contents
    assert_close(np.frombuffer(raw, "float32"), WANTED.ravel())


def test_many_sequences_share_a_stream_in_order_and_an_error_leaves_it_open(client):
    with streaming(client) as next_reply:
        for _ in range(2):
            for frame in range(9):
                for row in range(6):
                    flags = {"sequence_id": row + 1, "sequence_start": frame == 0, "sequence_end": frame == 8}
                    x = X[row : row + 1, frame : frame + 1]
                    if frame == 4:
                        client.async_stream_infer("gru", tensors(x=x * np.nan), request_id="bad", **flags)
                    client.async_stream_infer("gru", tensors(x=x), request_id=f"{row} {frame}", **flags)
        replies = [next_reply() for _ in range(2 * 6 * 10)]
    results = [reply for reply in replies if not isinstance(reply, Exception)]
    assert len(results) == 108 and all("finite" in str(reply) for reply in replies if reply not in results)
    for row in range(6):
        own = [result.as_numpy("y")[0, 0] for result in results if result.get_response().id.startswith(str(row))]
        assert_close(own, np.tile(WANTED[row], (2, 1)))


@pytest.mark.parametrize("model", ["gru", "sensors", "strided", "windowed", "alone"])
def test_a_step_on_a_stream_gets_what_a_single_call_gets(client, monkeypatch, model):
    plain_replies, response = [], plain._response
    monkeypatch.setattr(plain, "_response", lambda *given: plain_replies.append(1) or response(*given))
    x, beside = X[:1, :1], {}
    if model == "alone":
        x, beside = x[0], {"keep": np.ones(1, bool)}
    asked = [(x, {"sequence_start": True}), *[(x + n, {}) for n in range(4)], (x * np.nan, {}), (x[..., :2], {})]
    asked += [(x, {"outputs": [triton.InferRequestedOutput(name, count)]}) for name in "yz" for count in (0, 1)]
    asked += [(x, {"parameters": {"step": step}}) for step in (7, 7, 99)]
    asked += [(x.astype("float64"), {}), (x.view("int32"), {}), (x, {"sequence_end": True}), (x, {})]
    alone = []
    for values, flags in asked:
        try:
            alone.append(client.infer(model, tensors(x=values, **beside), sequence_id=77, **flags).get_response())
        except InferenceServerException as error:
            alone.append(error.message())
    with streaming(client) as next_reply:
        for (values, flags), wanted in zip(asked, alone, strict=True):
            client.async_stream_infer(model, tensors(x=values, **beside), sequence_id=77, **flags)
            if isinstance(reply := next_reply(), Exception):
                assert reply.message() == wanted
            else:
                del reply.get_response().parameters["triton_final_response"]
                assert reply.get_response() == wanted
    assert (len(plain_replies) >= 6) == (model != "alone")


def test_a_second_start_is_refused_unless_a_setting_allows_it(client, zoo):
    start = {"inputs": tensors(x=X[:1]), "sequence_id": "again", "sequence_start": True}
    client.infer("gru", **start)
    refused("FAILED_PRECONDITION", "--restart-sequences", client.infer, "gru", **start)
    with serving(zoo / "gru", grpc_port=0, restart_sequences=True) as other:
        afresh = triton.InferenceServerClient(f"127.0.0.1:{other.context.grpc_door.port}")
        assert_close([afresh.infer("gru", **start).as_numpy("y")[0] for _ in range(2)], [WANTED[0]] * 2)


@pytest.mark.tensorflow
def test_tensorflow_servings_client_predicts(server):
    import tensorflow as tf
    from tensorflow_serving.apis import get_model_metadata_pb2 as metadata
    from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc, predict_pb2
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    with grpc.insecure_channel(server.address) as channel:
        stub, spec = PredictionServiceStub(channel), {"name": "gru", "signature_name": "serving_default"}
        for x, given in (X, tf.make_tensor_proto(X)), (np.ones((1, 2, 3)), tf.make_tensor_proto(1.0, shape=[1, 2, 3])):
            reply = stub.Predict(predict_pb2.PredictRequest(model_spec=spec, inputs={"x": given}))
            assert_close(reply.outputs["y"].float_val, np.ravel([models.gru(row) for row in x]))
            assert (
                tf.make_ndarray(reply.outputs["y"]).shape == (*x.shape[:2], 4) and reply.model_spec.version.value == 1
            )
        found = stub.GetModelMetadata(
            metadata.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        )
        assert found.metadata["signature_def"].Unpack(signatures := metadata.SignatureDefMap())
        assert signatures.signature_def["serving_default"].inputs["x"].dtype == tf.float32.as_datatype_enum
        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "gru"})
        [status] = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request).model_version_status
        assert (status.version, status.state) == (1, status.AVAILABLE)
        huge = tf.make_tensor_proto(1.0, shape=[10**6, 10**6, 3])
        for inputs, code in ({"x": huge}, "RESOURCE_EXHAUSTED"), ({"z": given}, "INVALID_ARGUMENT"):
            with pytest.raises(grpc.RpcError) as caught:
                stub.Predict(predict_pb2.PredictRequest(model_spec=spec, inputs=inputs))
            assert caught.value.code().name == code


def test_a_key_is_needed_and_can_be_replaced_without_losing_sessions(zoo, tmp_path):
    def step(server, key, frames, **flags):
        client = triton.InferenceServerClient(f"127.0.0.1:{server.context.grpc_door.port}")
        assert client.is_server_ready()
        headers = {"authorization": f"Bearer {key}"}
        return client.infer("gru", tensors(x=X[:1, frames]), sequence_id=7, headers=headers, **flags).as_numpy("y")

    options = {"grpc_port": 0, "state_dir": tmp_path}
    with serving(zoo / "gru", api_keys="old,other", **options) as server:
        step(server, "old", slice(4), sequence_start=True)
    with serving(zoo / "gru", api_keys="new,other", key_history="old new", **options) as server:
        refused("UNAUTHENTICATED", "API key", step, server, "old", slice(4, 9))
        refused("NOT_FOUND", "has not started", step, server, "other", slice(4, 9))
        assert_close(step(server, "new", slice(4, 9)), WANTED[:1, 4:])


def test_stopping_ends_an_open_stream_at_once(zoo, tmp_path):
    port = free_port()
    with serving_apart(zoo / "gru", "--grpc-port", port, "--shutdown-timeout", 1000, log=tmp_path / "log") as server:
        client = triton.InferenceServerClient(f"127.0.0.1:{port}")
        with streaming(client) as next_reply:
            client.async_stream_infer("gru", tensors(x=X))
            assert_close(next_reply().as_numpy("y"), WANTED)
            server.process.send_signal(signal.SIGTERM)
            assert next_reply().status() == "StatusCode.UNAVAILABLE"
        assert server.process.wait(PATIENCE_S) == 0


def test_tls_covers_http_websockets_and_grpc(zoo, tmp_path, monkeypatch, capsys):
    cert, key, port, grpc_port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port(), free_port()
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    subprocess.run([*make, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert], check=True)
    flags = [
        "serve",
        zoo / "gru",
        "--port",
        port,
        "--grpc-port",
        grpc_port,
        "--bundle-dir",
        tmp_path,
        "--tls-cert",
        cert,
    ]
    monkeypatch.setattr("gruserve.api.server.configure_logs", lambda settings: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main([*map(str, flags), "--tls-key", str(cert)]) == 2 and "--tls-key" in capsys.readouterr().err
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with Process(["gruserve", *flags, "--tls-key", key], tmp_path / "log") as server:
        eventually(lambda: "serving gRPC" in server.printed())
        with Client(f"https://127.0.0.1:{port}") as client:
            assert_close(client.predict(X).output, WANTED)
            with client.session(websocket=True) as session:
                assert_close(session.step(X[0]).output, WANTED[0])
        secure = triton.InferenceServerClient(f"127.0.0.1:{grpc_port}", ssl=True, root_certificates=str(cert))
        assert_close(secure.infer("gru", tensors(x=X)).as_numpy("y"), WANTED)
        refused("UNAVAILABLE", None, triton.InferenceServerClient(f"127.0.0.1:{grpc_port}").is_server_live)
        assert server.stop(signal.SIGTERM) == 0 and "Traceback" not in server.printed()
