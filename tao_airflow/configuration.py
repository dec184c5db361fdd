"""Reads the `[tao]` settings. Importing Airflow takes a second, so a process without it reads the same sources."""

import configparser
import io
import json
import math
import os
import sys
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.settings import Settings

_FLAGS = dict.fromkeys(("1", "t", "true", "yes", "on"), True) | dict.fromkeys(("0", "f", "false", "no", "off"), False)


def airflow_option(section: str, key: str) -> str:
    if "airflow.sdk" in sys.modules:
        from airflow.sdk import conf

        return str(conf.get(section, key, fallback="") or "").strip()
    value = os.environ.get(f"AIRFLOW__{section.upper()}__{key.upper()}")
    if value is None:
        home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"))
        path = Path(os.environ.get("AIRFLOW_CONFIG", home / "airflow.cfg")).expanduser()
        parser = configparser.ConfigParser()
        try:
            with suppress(OSError), path.open("rb") as file:
                parser.read_file(io.TextIOWrapper(file, json.detect_encoding(file.peek())))
            value = parser.get(section, key, fallback="")
        except UnicodeDecodeError as error:
            raise InvalidInput(f"{path} cannot be read: {error}. Save it as UTF-8.") from None
        except configparser.Error as error:  # Its text quotes the line, which may hold a password.
            raise InvalidInput(f"{path} cannot be read ({type(error).__name__}). Correct that file.") from None
    return os.path.expandvars(value).strip()


def default_deferrable() -> bool:
    """Only the variable counts. Airflow writes False into every new airflow.cfg, so there it is nobody's choice."""
    return _FLAGS.get(os.environ.get("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "").strip().lower(), True)


def read_settings() -> Settings:
    values = {}
    for setting in fields(Settings):
        text = airflow_option("tao", setting.name) or os.environ.get(setting.metadata["variable"] or "", "").strip()
        if text:
            values[setting.name] = _parse(setting, text)
    return Settings(**values)


def _parse(setting: Field[Any], text: str) -> Any:
    default = setting.default
    subject = "The setting " + " or ".join(filter(None, (f"[tao] {setting.name}", setting.metadata["variable"])))
    if text[0] == text[-1] and text[0] in "\"'":
        raise InvalidInput(f"{subject} is in quotes, which would become part of its value. Remove them.")
    if isinstance(default, str):
        return text
    if isinstance(default, tuple):
        return tuple(part.strip() for part in text.split(",") if part.strip())
    with suppress(ValueError, KeyError, AttributeError):
        if default is MISSING:
            expected = 'a JSON object of job fields, such as {"image_pull_secret": "ngc"}'
            return dict(json.loads(text).items())
        if isinstance(default, bool):
            expected = "True or False"
            return _FLAGS[text.lower()]
        expected = "a number of seconds above 0"
        if 0 < float(text) < math.inf:
            return float(text)
    raise InvalidInput(f"{subject} must be {expected}. Correct it in airflow.cfg or the environment.")
