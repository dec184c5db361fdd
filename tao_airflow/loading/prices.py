"""The prices in the file that `[tao] teams` names."""

from tao_airflow.errors import InvalidInput
from tao_airflow.state.updates import LogFn, no_log


def load_prices(path: str, log: LogFn = no_log) -> dict[str, float]:
    """A broken file has none: hours are worth recording and reporting without them."""
    if not path:
        return {}
    from tao_airflow.loading.teams import load_teams  # noqa: PLC0415

    try:
        return load_teams(path).prices
    except InvalidInput as error:
        log(f"Warning: only the prices that are already recorded apply. {error}")
        return {}
