"""Job ids. One id names the record, the Job, its Service and its pods' hosts."""

import hashlib
import re
import unicodedata

from tao_airflow.errors import InvalidInput

# Leaves room for a probe's suffix, a rank and a pod's random tail within 63 characters.
MAX_STEM_CHARS = 37
# NVIDIA's tools make ids with capitals, dots and underscores; their records must stay readable.
_ANY_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
_SWEEP_PREFIX = "sweep."  # No id of our jobs has a dot.


def derive_id(name: str, key: str, collisions: int = 0) -> str:
    """The same key always gives the same id, so a step that is repeated finds its own earlier work."""
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = re.sub(r"[^a-z0-9]+", "-", ascii_name.lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"job-{stem}"
    digest = hashlib.sha256(f"{key}/{collisions}".encode()).hexdigest()
    return f"{stem[:MAX_STEM_CHARS].rstrip('-')}-{digest[:6]}"


def derive_sweep_id(name: str, key: str, collisions: int = 0) -> str:
    return _SWEEP_PREFIX + derive_id(name, key, collisions)


def is_sweep_id(value: object) -> bool:
    return is_id(value) and str(value).startswith(_SWEEP_PREFIX)


def is_id(value: object) -> bool:
    return isinstance(value, str) and _ANY_ID.fullmatch(value) is not None


def check_id(value: object) -> str:
    if not is_id(value):
        raise InvalidInput(
            f"{repr(value)[:80]} is not a job id. An id looks like dino-train-3fa9c2: "
            "it is the XCom of the step that opened the record, and `tao-airflow list` shows them all."
        )
    return str(value)


def secret_name(job_id: str) -> str:
    return f"tao-creds-{job_id}"


def is_secret_of_sweep(name: str) -> bool:
    return name.startswith(secret_name(_SWEEP_PREFIX))
