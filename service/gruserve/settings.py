"""The server's settings. Each is a flag of `gruserve serve`, and a GRUSERVE_* variable that the flag overrides."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gruserve.engine.device import parse_device
from gruserve.engine.limits import Limits
from gruserve.errors import Refusal

PREFIX = "GRUSERVE_"
DEFAULT_PORT = 8000
YEAR_S = 365 * 24 * 3600
# A command line shows in the list of processes.
ENVIRONMENT_ONLY = frozenset({"api_keys", "key_history"})

Count = Annotated[int, Field(ge=1, le=2**53)]
Seconds = Annotated[float, Field(ge=0, le=100 * YEAR_S)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True)

    paths: Annotated[tuple[Path, ...], NoDecode] = Field((), description="checkpoints, bundles, or folders of them")
    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(DEFAULT_PORT, ge=0, le=65535, description="the port to listen on; 0 takes a free one")
    grpc_port: int | None = Field(None, ge=0, le=65535, description="also serve gRPC, on this port")
    tls_cert: Path | None = Field(None, description="serve TLS on both ports, with this chain of certificates in PEM")
    tls_key: Path | None = Field(None, description="the key of --tls-cert, in PEM and with no password")
    device: Annotated[str, AfterValidator(parse_device)] = Field("auto", description="auto, cpu, cuda or cuda:N")
    workers: int = Field(1, ge=1, le=1024, description="server processes; more than one needs a Redis store")
    store: str = Field(
        "memory", repr=False, description="where sessions live: memory, or redis[s][+cluster|+sentinel]://..."
    )
    store_replicas: int = Field(0, ge=0, le=64, description="answer a change only when so many Redis replicas have it")
    state_dir: Path | None = Field(None, description="keep the memory store's sessions here across restarts")
    bundle_dir: Path | None = Field(None, description="keep converted bundles here, not in the user's cache")
    allow_code: bool = Field(False, description="let a model.toml name Python files, which are then run")
    idle_timeout: Seconds = Field(3600, gt=0, description="seconds without a step, after which a session expires")
    remember_expired: Seconds = Field(3600, description="seconds for which an expired session answers 410, not 404")
    restart_sequences: bool = Field(False, description="let a second sequence_start begin afresh, as in Triton")
    max_sessions: Count = Field(200_000, description="live sessions, over all replicas of a store")
    replay_window: Count = Field(
        Limits.replay_window, description="steps in flight on a WebSocket whose retries are still answered"
    )
    max_body_bytes: Count = Field(128 * 2**20, description="the size of a request or a WebSocket message")
    max_held_bytes: Count | None = Field(
        None, description="requests and replies held at once (default: 8 times --max-body-bytes, at least 256 MiB)"
    )
    max_rows: Count = Field(Limits.rows, description="rows in a request, or sessions in a message")
    max_frames: Count = Field(Limits.frames, description="frames in a request, over all its rows")
    max_output_values: Count = Field(Limits.output_values, description="numbers in a reply")
    max_window: Count = Field(Limits.window, description="frames in the window of a session")
    max_generate: Count = Field(Limits.generated, description="frames that a request may generate for a row")
    max_queue: Count = Field(Limits.queue, description="steps that may wait, and likewise predictions")
    shutdown_timeout: Count = Field(20, description="seconds that accepted work gets after SIGTERM")
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = Field((), description="comma-separated bearer keys")
    key_history: Annotated[tuple[SecretStr, ...], NoDecode] = Field(
        (), description="comma-separated lines of keys, each replacing the one before it, with spaces between"
    )
    allowed_origins: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="comma-separated origins whose pages may call the server, or *"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="debug, info, warning or error")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="json or text; auto is text on a terminal")

    @property
    def limits(self) -> Limits:
        sizes = self.max_rows, self.max_frames, self.max_output_values, self.max_window
        return Limits(*sizes, self.max_queue, self.replay_window, self.max_generate)

    @field_validator("paths", mode="before")
    @classmethod
    def _split_paths(cls, value: Any) -> Any:
        return [path for path in value.split(os.pathsep) if path] if isinstance(value, str) else value

    @field_validator("api_keys", "key_history", "allowed_origins", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (items := [item.strip() for item in value.split(",") if item.strip()]) and value:
            raise ValueError("it is set but lists nothing; give a comma-separated list, or unset it")
        return items

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: Any) -> Any:
        """Kubernetes sets GRUSERVE_PORT=tcp://... in every pod beside a Service named gruserve."""
        return DEFAULT_PORT if isinstance(value, str) and value.startswith("tcp://") else value

    @field_validator("store")
    @classmethod
    def _check_store(cls, value: str) -> str:
        if value != "memory" and not re.match(r"(rediss?(\+cluster|\+sentinel)?|unix)://", value):
            raise ValueError("give memory, or an address of redis[s][+cluster|+sentinel]:// or unix://")
        return value

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().rstrip("/") for origin in origins)
        for origin in origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(f"{origin!r} is not an origin; give one like https://app.example.com, or *")
        return tuple(re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.workers > 1 and self.store == "memory":
            raise ValueError("--workers above 1 needs --store redis://..., since workers share no memory")
        if self.state_dir is not None and self.store != "memory":
            raise ValueError("--state-dir is for the memory store; with a Redis --store, Redis keeps the sessions")
        if self.store_replicas and self.store == "memory":
            raise ValueError("--store-replicas is for a Redis --store")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.workers > 1 and self.grpc_port == 0:
            raise ValueError("--workers above 1 share a --grpc-port, so it can't be 0")
        lines = [line.get_secret_value().split() for line in self.key_history]
        if any(len(line) < 2 for line in lines) or len(set(chain(*lines))) < sum(map(len, lines)):
            raise ValueError(f"each line of {PREFIX}KEY_HISTORY must be like 'OLD NEW', and no key may come twice")
        if self.max_held_bytes is not None and self.max_held_bytes < 2 * self.max_body_bytes:
            raise ValueError(f"--max-held-bytes must be at least twice --max-body-bytes ({self.max_body_bytes})")
        return self


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(**given: Any) -> Settings:
    """Like `Settings(...)`, with a refusal that names the flag and the variable."""
    try:
        return Settings(**given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            for name in map(str, problem["loc"][:1]):
                message = f"{flag_of(name) if name in given else PREFIX + name.upper()}: {message}"
            problems.append(message)
        raise Refusal("; ".join(problems)) from None
