"""`gruserve serve`. Its flags are the fields of `Settings`."""

import argparse

from gruserve.settings import ENVIRONMENT_ONLY, PREFIX, Settings, flag_of, read_settings

METAVARS = {
    "host": "ADDRESS", "device": "DEVICE", "store": "STORE", "state_dir": "DIR", "bundle_dir": "DIR",
    "idle_timeout": "SECONDS", "remember_expired": "SECONDS", "shutdown_timeout": "SECONDS",
    "allowed_origins": "ORIGINS", "log_level": "LEVEL", "log_format": "FORMAT", "tls_cert": "FILE",
    "tls_key": "FILE",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Each option is also a variable, such as {PREFIX}IDLE_TIMEOUT. "
        f"{PREFIX}API_KEYS (comma-separated) makes callers send Authorization: Bearer KEY."
    )
    for name, field in Settings.model_fields.items():
        if name == "paths":
            parser.add_argument(name, nargs="*", metavar="PATH", help=field.description)
        elif field.annotation is bool:
            parser.add_argument(flag_of(name), action="store_true", default=None, help=field.description)
        elif name not in ENVIRONMENT_ONLY:
            default = f" (default: {field.default})" if field.default else ""
            parser.add_argument(flag_of(name), metavar=METAVARS.get(name, "N"), help=f"{field.description}{default}")


def run(arguments: argparse.Namespace) -> None:
    from gruserve.api.server import serve

    given = {name: value for name, value in vars(arguments).items() if value not in (None, [])}
    serve(read_settings(**{name: value for name, value in given.items() if name in Settings.model_fields}))
