"""Files that may hold credentials."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from tao_airflow.job.credential_patterns import first_token_shape

MAX_LINTED_BYTES = 1 << 20
_PRIVATE = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials"),
    *(".aws", ".azure", ".docker", ".gnupg", ".kube", ".ngc", ".ssh", "kubeconfig", "*.kubeconfig"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx", "*.ppk", "*.jks"),
)
_SAMPLES = (".example", ".sample", ".template")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/:-]{8}")
_HEAD_BYTES = 16 << 10
_NAMED_AS_SECRET = re.compile(
    r"(?i)(?<![a-z])(?:(?:secret|credential|password|api[_-]?key)s?(?![a-z])|token(?:\.\w+)?$)|\.key$"
)


def has_private_name(name: str) -> bool:
    return not name.endswith(_SAMPLES) and any(fnmatchcase(name.lower(), pattern) for pattern in _PRIVATE)


def holds_private_key(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_HEAD_BYTES)))


def is_ignored_as_secret(name: str, path: Path) -> bool:
    """People commit a blank secrets.yaml, list it in .gitignore, and then fill it in."""
    if _NAMED_AS_SECRET.search(name) and not name.endswith(_SAMPLES):
        return True
    with path.open("rb") as file:
        return first_token_shape(file.read(MAX_LINTED_BYTES).decode(errors="replace")) is not None
