"""The one way for the server to stop itself."""

import logging
import threading

happened = threading.Event()

log = logging.getLogger("gruserve")


def stop_server(reason: str) -> None:
    """From any thread. `gruserve serve` stops as on SIGTERM, but exits with 1. Any other program only logs it."""
    log.critical("the server can't go on: %s", reason)
    happened.set()
