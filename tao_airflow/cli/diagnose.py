"""`tao-airflow diagnose`: tries the failure rules on a file."""

import io
import json
from collections import deque

import click

from tao_airflow.cli.output import answer, json_option
from tao_airflow.configuration import read_settings
from tao_airflow.engine.diagnosis.log_causes import explain
from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.errors import Refused


@click.command(epilog="Example: tao-airflow diagnose train.log --rules rules.yaml")
@click.argument("log_file", type=click.File("rb"))
@click.option("--rules", help="A file of rules to try first. Default: [tao] failure_rules.")
@json_option
def diagnose(log_file: io.RawIOBase, rules: str | None) -> None:
    """Explain the failure at the end of a log file, as for a job. Exits 1 if the log shows none."""
    data = io.BufferedReader(log_file)
    # PowerShell redirects in UTF-16. A log that was truncated in place begins with NULs.
    lines = io.TextIOWrapper(data, json.detect_encoding(data.peek().lstrip(b"\0")), "replace", newline="\n")
    found = explain(list(deque(lines, maxlen=5000)), rules=load_rules(rules or read_settings().failure_rules))
    if not found:
        raise Refused("The end of that log shows no error.")
    rule = found.rule
    fields = {"reason": rule.reason, "err_class": rule.err_class, "message": found.message, "suggestion": rule.remedy}
    rows = [*map(list, fields.items()), ["retried", "yes" if rule.retriable else "no"]]
    answer(fields | {"retriable": rule.retriable, "log_lines": found.lines}, rows)
