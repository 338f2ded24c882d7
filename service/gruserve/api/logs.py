"""Logs on standard error: one JSON object a line, or plain text for a terminal."""

import logging
import sys
from datetime import UTC, datetime

import orjson

from gruserve.settings import Settings

STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: str(value) for name, value in vars(record).items() if name not in STANDARD_FIELDS}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps({name: text.encode(errors="replace").decode() for name, text in line.items()}).decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{super().format(record)}\n{getattr(record, 'traceback', '')}".rstrip()


def configure_logs(settings: Settings) -> None:
    text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s", "%X") if text else JsonFormatter())
    # Other libraries stay at warnings: below that, websockets logs headers and messages, and so keys and inputs.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("gruserve").setLevel(settings.log_level.upper())
