"""`tao-airflow diagnose`: tries the failure rules on a file."""

from collections import deque
from typing import BinaryIO

import click

from tao_airflow.cli.output import as_json, show_json, show_table
from tao_airflow.configuration import read_settings
from tao_airflow.engine.diagnosis.log_causes import explain
from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.engine.logs.display import readable_lines
from tao_airflow.errors import Refused


@click.command(epilog="Example: tao-airflow diagnose train.log --rules rules.yaml")
@click.argument("log_file", type=click.File("rb"))
@click.option("--rules", help="A file of rules to try first. Default: [tao] failure_rules.")
@as_json
def diagnose(log_file: BinaryIO, rules: str | None, as_json: bool) -> None:
    """Explain the failure at the end of a log file, as for a job. Exits 1 if the log shows none."""
    tail = b"".join(deque(log_file, maxlen=5000))
    found = explain(readable_lines(tail), rules=load_rules(rules or read_settings().failure_rules))
    if not found:
        raise Refused("The end of that log shows no error.")
    rule = found.rule
    fields = {"reason": rule.reason, "err_class": rule.err_class, "message": found.message, "suggestion": rule.remedy}
    if as_json:
        show_json(fields | {"retriable": rule.retriable, "log_lines": found.lines})
    else:
        show_table([], [*map(list, fields.items()), ["retried", "yes" if rule.retriable else "no"]])
