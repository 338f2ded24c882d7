"""Damaged requests, records and files get a result or a refusal."""

import asyncio
import json
import logging
import shutil
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

import gruserve
from gruserve.errors import GruserveError, Overloaded, Refusal
from gruserve.scoring.job import Job, score_file
from gruserve.scoring.table import Reading
from gruserve.sessions import record
from tests.processing.building import processing
from tests.support.servers import assert_close, read_reply, serving, stream_message, stream_replies, to_json
from tests.support.zoo import frames, gru, write_zoo
from tests.system.fuzz.capped import assert_finds_nothing, try_each
from tests.system.fuzz.mutations import ODD_VALUES, damage_bytes, damage_document

X = frames(1, 4)[0].tolist()
ROWS = {
    "gru": {"x": X},
    "strided": {"x": X},
    "windowed": {"x": X},
    "sensors": {"x": [dict(zip("abc", frame, strict=True)) for frame in X]},
    "tokens": {"ids": [1, 2, 3], "gain": [1.0, 2.0]},
    "words": {"ids": "good film", "gain": [1.0, 2.0]},
}
TOML = """window = 4
checkpoint = "*"
[convert]
state = {h = "h2"}
[input]
features = ["a", "b", "c"]
scaler = {min = [1, 2, 3], max = 9, range = [-1, 1]}
[output]
labels = ["no", "yes"]
threshold = 0.5
"""
CSV = 'Readings\n\nid;A;b;c\nn;1,5;2;3\n"s";4;5,25;6\nn;7;8;1.000,5\n'
FAILURES = {"internal", "overloaded"}
OCTETS = {"content-type": "application/octet-stream"}


def damage_json(rng, document):
    if rng.random() < 0.8:
        return to_json(damage_document(rng, document)).encode()
    return damage_bytes(rng, to_json(document).encode())


def raw(rows):
    return b"".join(struct.pack("<3f", *row) for row in rows)


class Targets:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.sensors = gruserve.load(folder / "zoo" / "sensors", device="cpu")

    def send(self, method, path, body=None, headers=None):
        reply = self.server.call(method, path, body, headers)
        assert reply.status < 400 or (reply.status < 500 and reply.body["code"]), reply

    def open(self, rng):
        model = rng.choice(list(ROWS))
        stepped = dict(ROWS[model])
        given = {"gain": stepped.pop("gain")} if "gain" in stepped else None
        return self.server.session(model, inputs=given), stepped

    def json_predict(self, rng):
        model = rng.choice(list(ROWS))
        body = {"model": model, "inputs": {name: [row, row] for name, row in ROWS[model].items()}}
        if model != "windowed":
            reply = self.server.predict(**body, return_state=True)
            body |= {"version": reply["version"], "state": reply["state"], "return_state": True}
        self.send("POST", "/predict", damage_json(rng, body))

    def json_session(self, rng):
        session, stepped = self.open(rng)
        self.send("POST", session + "/steps", damage_json(rng, {"inputs": stepped, "step": 0}))
        state = self.server.ok("GET", session + "/state")
        self.send("PUT", session + "/state", damage_json(rng, state))
        self.send("POST", session + "/steps", {"inputs": stepped})
        creation = state | {"model": self.server.ok("GET", session)["model"], "id": "id", "window": 3}
        self.send("POST", "/sessions", damage_json(rng, creation))

    def binary_predict(self, rng):
        version = self.server.ok("GET", "/models/gru")["version"]
        header = {"model": "gru", "version": version, "inputs": {"x": [1, 4, 3]}, "state": {"h": [1, 4]}}
        whole = rng.random() < 0.3
        text = to_json(header).encode() if whole else damage_json(rng, header)
        body = struct.pack("<I", len(text)) + text + raw(X) + bytes(16)
        self.send("POST", "/predict", damage_bytes(rng, body) if whole else body, OCTETS)

    def binary_steps(self, rng):
        session, _ = self.open(rng)
        with self.server.socket(session + "/stream?step=0") as socket:
            socket.send(damage_bytes(rng, raw(X)))
            reply = socket.recv()
            assert isinstance(reply, bytes) or json.loads(reply)["status"] < 500, reply
        with self.server.socket("/stream") as socket:
            socket.send(damage_bytes(rng, stream_message([(session, -1, raw(X[:1]))] * 2)))
            reply = socket.recv()
            codes = [json.loads(reply)["code"]] if isinstance(reply, str) else stream_replies(reply)
            assert FAILURES.isdisjoint(codes), reply

    def open_inference(self, rng):
        sequence = {"sequence_id": rng.randrange(10**9), "sequence_start": True, "sequence_end": True, "step": 0}
        x = {"name": "x", "datatype": "FP32", "shape": [1, 4, 3], "parameters": {"binary_data_size": 48}}
        words = {"name": "ids", "datatype": "BYTES", "shape": [1, 1], "data": ["good film"]}
        gain = {"name": "gain", "datatype": "FP64", "shape": [1, 2], "data": [[1.0, 2.0]]}
        model, inputs, output, tail = rng.choice([("sensors", [x], "y", raw(X)), ("words", [words, gain], "last", b"")])
        outputs = [{"name": output, "parameters": {"classification": 2, "binary_data": True}}]
        body = {"id": "a", "inputs": inputs, "outputs": outputs, "parameters": rng.choice([{}, sequence])}
        text = damage_json(rng, body)
        self.send("POST", f"/v2/models/{model}/infer", text + tail, {"inference-header-content-length": len(text)})

    def tf_serving(self, rng):
        model = rng.choice(list(ROWS))
        forms = {"instances": [ROWS[model]] * 2}, {"inputs": {name: [row] for name, row in ROWS[model].items()}}
        self.send("POST", f"/v1/models/{model}:predict", damage_json(rng, rng.choice(forms)))

    def stored_session(self, rng):
        """Whatever is in one record, the session behind it in the batch gets its own numbers."""
        server, (session, stepped), bystander = self.server, self.open(rng), self.server.session()
        server.step(session, stepped)
        server.step(bystander, X[:1])
        store, ids = server.context.store, [path.rpartition("/")[2] for path in (session, bystander)]
        [old] = asyncio.run(store.load([f"-/{ids[0]}"]))
        fields = msgspec.structs.asdict(old)
        name = rng.choice(["state", "given", "replies", "window", "step", None])
        if name is not None:
            numbers = [-1, 0, 1, 5, 2**62, 2**63]
            fields[name] = rng.choice(numbers) if name in ("window", "step") else damage_bytes(rng, fields[name])
        data = record.encode(record.Session(**fields))
        with suppress(GruserveError):
            new = record.decode(data if name else damage_bytes(rng, data))
            asyncio.run_coroutine_threadsafe(store.replace(f"-/{ids[0]}", old, new), server.loop).result()
        self.send("GET", session + "/state")
        self.send("POST", session + "/steps", {"inputs": stepped, "step": 0})
        with server.socket("/stream") as socket:
            socket.send(stream_message([(id, -1, raw(X[1:2])) for id in ids]))
            first, reply = stream_replies(socket.recv())
        assert first not in FAILURES
        assert_close(read_reply(reply)[1], gru(X)[1:2])

    def manifest(self, rng):
        name = rng.choice(list(ROWS))
        folder = shutil.copytree(self.folder / "zoo" / name, self.folder / "bundle", dirs_exist_ok=True)
        document = json.loads((folder / "manifest.json").read_text())
        tensor = rng.choice(document["signature"]["inputs"] + document["signature"]["outputs"])
        if rng.random() < 0.3:
            tensor[rng.choice(["clock", "min_frames", "vocabulary", "frame_axis"])] = rng.choice(ODD_VALUES[3:16])
        part = rng.choice(["signature", "surroundings", None])
        if part in document:
            document[part] = damage_document(rng, document[part])
        (folder / "manifest.json").write_bytes(to_json(document).encode() if part else damage_json(rng, document))
        try:
            model = gruserve.load(folder, device="cpu")
        except Refusal:
            return
        stepped = dict(ROWS[name])
        given = {"gain": stepped.pop("gain")} if "gain" in stepped else None
        for call in (
            lambda: model.predict({name: [row] for name, row in ROWS[name].items()}),
            lambda: model.stream(inputs=given).step(stepped),
            lambda: model.stream(inputs=given, window=3).step(stepped),
        ):
            try:
                call()
            except GruserveError as error:
                assert not isinstance(error, Overloaded)

    def model_toml(self, rng):
        with suppress(Refusal):
            processing(self.folder, damage_bytes(rng, TOML.encode()).decode(errors="replace"))

    def csv(self, rng):
        file = self.folder / "data.csv"
        file.write_bytes(damage_bytes(rng, CSV.encode(rng.choice(["utf-8", "utf-8", "utf-16"]))))
        with suppress(Refusal):
            score_file(
                self.sensors,
                Job(
                    file,
                    self.folder / "scores.csv",
                    reading=Reading(rng.choice(["id", None]), time=rng.choice([[], ["id"]])),
                ),
            )


TARGETS = [
    "json_predict", "json_session", "binary_predict", "binary_steps", "open_inference", "tf_serving",
    "stored_session", "manifest", "model_toml", "csv",
]  # fmt: skip


def fuzz(names):
    logging.basicConfig(level=logging.ERROR, format="%(message)s\n%(traceback)s")
    with tempfile.TemporaryDirectory() as folder, serving(write_zoo(Path(folder, "zoo"))) as server:
        targets = Targets(Path(folder), server)
        try_each([getattr(targets, name) for name in names], 40, 2**31)


def test_each_damaged_input_gets_a_result_or_a_refusal():
    assert_finds_nothing("test_serving_parsers")


if __name__ == "__main__":
    fuzz(sys.argv[1:] or TARGETS)
