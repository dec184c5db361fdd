"""Adds random passwords and keys for docker-compose.yaml to .env. Those there stay, as volumes depend on them."""

import base64
import re
import secrets
from pathlib import Path

NAMES = ("AIRFLOW_PASSWORD", "AIRFLOW_SECRET", "MINIO_PASSWORD", "POSTGRES_PASSWORD", "REDIS_PASSWORD")


def random_values() -> dict[str, str]:
    """Hexadecimal needs no quoting in an address or in JSON. The key that signs logins must have 64 bytes."""
    values = {name: secrets.token_hex(32 if name == "AIRFLOW_SECRET" else 16) for name in NAMES}
    return values | {"AIRFLOW_FERNET_KEY": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()}


def complete(path: Path) -> None:
    path.touch(0o600)
    path.chmod(0o600)
    text = path.read_text(encoding="utf-8-sig")
    present = re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*\S", text)
    missing = [f"{name}={value}" for name, value in random_values().items() if name not in present]
    path.write_text("".join(f"{line}\n" for line in (*text.splitlines(), *missing)), encoding="utf-8")


if __name__ == "__main__":
    complete(Path(__file__).resolve().parents[1] / ".env")
    print("The passwords are in .env. Log in to Airflow as admin, with its AIRFLOW_PASSWORD.")
