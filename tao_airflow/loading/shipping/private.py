"""Files that may hold credentials."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

from tao_airflow.job.credential_patterns import first_token_shape
from tao_airflow.state.left_out import is_source

MAX_LINTED_BYTES = 1 << 20
_PRIVATE = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".flaskenv", ".*_history", ".vault-token", ".htpasswd", "*.kdbx"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".git-credentials", ".pgpass", ".my.cnf", ".mylogin.cnf"),
    *(".aws", ".azure", ".oci", ".gsutil", ".boto", ".s3cfg", ".passwd-s3fs", ".mc", "rclone.conf", ".rclone.conf"),
    *(".docker", ".dockercfg", ".dockerconfigjson", ".kube", "kubeconfig", "*.kubeconfig"),
    *("*kubeconfig*.y*ml", "pip.conf", "pip.ini", ".condarc"),
    *(".terraformrc", "*.tfrc.json", "*.tfstate", "*.tfstate.backup", "*accesskeys.csv", "client_secret*.json"),
    *(".ngc", ".kaggle", "kaggle.json", ".huggingface", "stored_tokens", ".databrickscfg", ".comet.config"),
    *("clearml.conf", ".modal.toml", ".secrets"),
    *(".ssh", ".gnupg", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keytab"),
)
_PRIVATE_PLACES = (".dvc/config.local", "gh/hosts.yml", "gcloud/*.db")
# A folder or a source file of such a name is more likely a program's.
_PRIVATE_FILE = re.compile(
    r"\.?(?:(?:[\w.-]*[._-])?(?:secrets?|credentials?|api[_-]?keys?)(?:[._-](?:local|dev|prod|production|staging))?"
    r"|(?:(?:hf|ngc|wandb|github|api|access|auth)[_-])?token)(?:\.(?:ya?ml|json|toml|ini|cfg|conf|properties|txt|csv))?"
)
_SAMPLE = re.compile(r"[._-](?:example|sample|template|dist)$")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/:-]{8}")
# What the usual tools write, whatever their file is called.
_LOGIN = re.compile(
    rb"(?i)(?:secret_?(?:access_?)?key|client[_-]secret|refresh[_-]token|client-key-data|_authtoken)"
    rb"""["']?[ \t]*[=:][ \t]*["']?(?![./~])(?=[\w+/.~-]{0,60}[0-9])[\w+/.~-]{20}"""
    rb"""|"auth":\s*"[\w+/]{16}|\bmachine\s+\S+\s+login\s+\S+\s+password\s+[^\s$<{]{8}"""
)
_PROSE_AND_CODE = (".md", ".rst", ".html", ".ipynb", ".js", ".ts", ".go", ".rs", ".java")
_HEAD_BYTES = 16 << 10
_NAMED_AS_SECRET = re.compile(
    r"(?i)(?<![a-z])(?:(?:secret|credential|password|api[_-]?key)s?(?![a-z])|token(?:\.\w+)?$)|\.key$"
)


def has_private_name(name: str) -> bool:
    """Of a file or a folder."""
    return not _SAMPLE.search(name) and any(fnmatchcase(name.lower(), pattern) for pattern in _PRIVATE)


def is_credential_file(path: Path) -> bool:
    """By a name that only a file's can tell, or by its first lines."""
    if _PRIVATE_FILE.fullmatch(path.name.lower()) or any(map(path.match, _PRIVATE_PLACES)):
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # That makes ASCII of UTF-16 and UTF-32.
    is_settings = not (is_source(path.name) or path.name.endswith(_PROSE_AND_CODE) or _SAMPLE.search(path.name))
    return bool(_PRIVATE_KEY.search(head) or (is_settings and _LOGIN.search(head)))


def text_of(content: bytes) -> str:
    """Empty for what is too large to search for tokens, or is not text."""
    if len(content) > MAX_LINTED_BYTES:
        return ""
    text = content.decode(json.detect_encoding(content), errors="replace")
    return "" if "\0" in text else text


def is_ignored_as_secret(name: str, path: Path) -> bool:
    """People commit a blank secrets.yaml, list it in .gitignore, and then fill it in."""
    if _NAMED_AS_SECRET.search(name) and not _SAMPLE.search(name):
        return True
    with path.open("rb") as file:
        return first_token_shape(file.read(MAX_LINTED_BYTES).decode(errors="replace")) is not None
