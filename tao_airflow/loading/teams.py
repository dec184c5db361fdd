"""Reads the file that `[tao] teams` names."""

from functools import lru_cache
from pathlib import Path

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.formats import MAX_BYTES, parse_document, without_aids
from tao_airflow.job.documents.validation import raise_if_errors, validated
from tao_airflow.job.teams import Teams


def load_teams(path: str) -> Teams:
    """As the file is now. Without a path there are no teams."""
    if not path:
        return Teams()
    try:
        with Path(path).expanduser().open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise InvalidInput(
            f"[tao] teams ({path}) cannot be read: {error.strerror}. Put it wherever jobs are submitted or watched."
        ) from None


@lru_cache(maxsize=1)
def _parse(data: bytes, path: str) -> Teams:
    document = parse_document(data, path, keep_text=lambda at: len(at) > 2 and at[2] in ("dags", "users"))
    fields = {key: part for key, part in without_aids(document).items() if part is not None}
    subject = f"[tao] teams ({path})"
    teams = validated(Teams, fields, subject)
    contradictions = (
        f"teams.{name}.guaranteed_gpus is {team.guaranteed_gpus}, above its max_gpus of {team.max_gpus}. Lower it."
        for name, team in teams.teams.items()
        if team.max_gpus is not None and team.guaranteed_gpus > team.max_gpus
    )
    raise_if_errors(subject, contradictions)
    return teams
