"""Every error that gruserve raises on purpose. A message names the thing, the problem and the way out."""

from typing import Any, ClassVar

# The exit status of a command that ends with one of these.
REFUSED = 2


class GruserveError(Exception):
    """`code` is stable; `details` are further members of the HTTP problem document."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details


class Refusal(GruserveError):
    """A file, a setting or a device can't be used as asked."""

    code = "refused"


class Unsupported(Refusal):
    """A layer, or a way of calling it, that has no op of ours."""


class Incomplete(Refusal):
    """A sound checkpoint that needs code or an extra. Its details, if any, are what `inspect` can tell without."""


class NotOnnx(Refusal):
    """A traced layer that ONNX can't express. Its model can still become a SavedModel."""


class Unauthorized(GruserveError):
    code = "unauthorized"


class ForbiddenOrigin(GruserveError):
    code = "forbidden_origin"


class UnknownModel(GruserveError):
    code = "unknown_model"


class UnknownSession(GruserveError):
    code = "unknown_session"


class StepConflict(GruserveError):
    code = "step_conflict"


class SessionExists(GruserveError):
    code = "session_exists"


class VersionMismatch(GruserveError):
    code = "version_mismatch"


class SessionExpired(GruserveError):
    code = "session_expired"


class TooLarge(GruserveError):
    code = "too_large"


class BadInput(GruserveError):
    code = "bad_input"


class NotStreamable(GruserveError):
    code = "not_streamable"


class NonFiniteResult(GruserveError):
    code = "non_finite_result"


class TooManySessions(GruserveError):
    code = "too_many_sessions"


class Overloaded(GruserveError):
    code = "overloaded"


class StoreUnavailable(GruserveError):
    code = "store_unavailable"


class Unreachable(GruserveError):
    """The client got no answer in the time that it was given."""

    code = "unreachable"
