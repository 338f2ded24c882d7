"""Clients for a gruserve server, with NumPy in and out. They number steps, retry, reconnect and resume by themselves.

```python
with Client("http://127.0.0.1:8000") as client, client.session() as session:
    forecast = session.step(frames).output
```
"""

from gruserve.client._asynchronous import AsyncClient, AsyncSession
from gruserve.client._blocking import Client, Session
from gruserve.errors import (
    BadInput,
    ForbiddenOrigin,
    GruserveError,
    NonFiniteResult,
    NotStreamable,
    Overloaded,
    SessionExists,
    SessionExpired,
    StepConflict,
    StoreUnavailable,
    TooLarge,
    TooManySessions,
    Unauthorized,
    UnknownModel,
    UnknownSession,
    Unreachable,
    VersionMismatch,
)
from gruserve.results import Result, State

__all__ = [
    "AsyncClient",
    "AsyncSession",
    "BadInput",
    "Client",
    "ForbiddenOrigin",
    "GruserveError",
    "NonFiniteResult",
    "NotStreamable",
    "Overloaded",
    "Result",
    "Session",
    "SessionExists",
    "SessionExpired",
    "State",
    "StepConflict",
    "StoreUnavailable",
    "TooLarge",
    "TooManySessions",
    "Unauthorized",
    "UnknownModel",
    "UnknownSession",
    "Unreachable",
    "VersionMismatch",
]
