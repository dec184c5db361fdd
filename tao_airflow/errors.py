"""The errors that users see. Each message says what happened, the evidence and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class TaoError(Exception):
    """The message explains it in full, so no traceback is needed. Raise one of the classes below."""


class PermanentError(TaoError):
    """Trying again cannot help. A task fails without a retry."""


class InvalidInput(PermanentError, ValueError):
    """A job, a file, an id or a setting is wrong."""


class Refused(PermanentError):
    """Preflight, the capacity gate or the cluster turned the job down."""


class DamagedFile(PermanentError):
    """A file in the store cannot be decoded."""


class RetryableError(TaoError):
    """The cause may pass. It never ends a job: the task tries again."""


class Unavailable(RetryableError):
    """The cluster or the store cannot be reached."""


class StoreUnavailable(Unavailable):
    """The store cannot be read or written."""


class StopNotRecorded(Unavailable):
    """A job was stopped in the cluster, but the store does not say so yet."""


class MissingSecretValue(RetryableError):
    """A reference in `secrets` has no value, which is also Airflow's answer while its secrets backend is down."""


class NeedsCredentials(RetryableError):
    """The job has no Secret, and its values are variables of a process other than this one."""


class MissingConnection(RetryableError):
    """Airflow also says this of a Connection whose secrets backend is down."""


class PreflightMayPass(RetryableError):
    """Preflight failed only on the store or on secrets, which may be down for a moment."""


class WrongCluster(RetryableError):
    """The credentials do not lead to the job's cluster, perhaps only because they are out of date."""


class NewerFormat(RetryableError):
    """A newer release wrote the file. This process may be about to be upgraded."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Says whose input was wrong, as in `Task train: ...`."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{subject}: {error}") from None
