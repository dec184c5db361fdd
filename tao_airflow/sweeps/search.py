"""Optuna samples and prunes. Its study is made anew from the stored trials, so any process can ask it."""

import bisect
import math
import warnings
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.state.sweep import Curve, Dimension, Search, Trial

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import TrialState, create_trial
except ImportError:
    raise InvalidInput(
        "A sweep needs Optuna here, and on every worker and triggerer. Run: pip install 'tao-airflow[sweep]'"
    ) from None

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", module="optuna|tao_airflow.sweeps")

_RANDOM_TRIALS = 5
_KEPT_PERCENT = 25.0
# Early values say little, and late in a trial there is little left to save. Both are shares of a whole trial.
_WARM_UP, _TOO_LATE = 0.1, 0.8
_MAX_REPORTS = 20


def suggest(search: Search, trials: list[Trial]) -> dict[str, Any]:
    """The values for the next trial. They differ from every earlier trial's."""
    distributions = {each.key: _distribution(each) for each in search.space}
    seed = (search.seed * 1_000_003 + len(trials)) % 2**32
    sampler = optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=_RANDOM_TRIALS, multivariate=True, constant_liar=True
    )
    study = optuna.create_study(direction=search.direction, sampler=sampler)
    study.add_trials(_told(search, trial, distributions) for trial in trials)
    tried = {repr(trial.params) for trial in trials}
    params = _values(search, study.ask(distributions).params)
    at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for _ in range(20 * len(tried)):
        if repr(params) not in tried:
            break
        params = _values(search, at_random.ask(distributions).params)
    return params


def should_prune(search: Search, trials: list[Trial], curve: Curve) -> bool:
    """Whether a running trial's best value so far is behind what most complete trials had by then."""
    complete = [trial for trial in trials if trial.state == "COMPLETE" and trial.curve]
    if not complete or not curve:
        return False
    now, length = curve[-1][0], max(trial.curve[-1][0] for trial in complete)
    if not _WARM_UP * length <= now < _TOO_LATE * length:
        return False
    pruner = optuna.pruners.PercentilePruner(_KEPT_PERCENT, n_startup_trials=1)
    study = optuna.create_study(direction=search.direction, pruner=pruner, sampler=optuna.samplers.RandomSampler())
    for trial in complete:
        if (value := _value_at(trial.curve, now)) is not None:
            study.add_trial(create_trial(value=trial.value, intermediate_values={_MAX_REPORTS: value}))
    running, recent = study.ask(), curve[-_MAX_REPORTS:]
    for step, (_, value) in enumerate(recent, _MAX_REPORTS + 1 - len(recent)):
        running.report(value, step)
    return running.should_prune()


def _value_at(curve: Curve, x: float) -> float | None:
    """Trials may report at different steps, so it lies on the line between two reports."""
    after = bisect.bisect_left(curve, (x, -math.inf))
    if after == len(curve) or (after == 0 and curve[0][0] != x):
        return None
    (x0, y0), (x1, y1) = curve[max(after - 1, 0)], curve[after]
    return y1 if x1 == x else y0 + (y1 - y0) * (x - x0) / (x1 - x0)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:  # By index, since Optuna takes no lists or mappings.
        return CategoricalDistribution(list(range(len(dimension.choices))))
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def _values(search: Search, asked: dict[str, Any]) -> dict[str, Any]:
    def value(dimension: Dimension) -> Any:
        sample = asked[dimension.key]
        if dimension.choices or isinstance(sample, int):
            return dimension.choices[sample] if dimension.choices else sample
        rounded = float(f"{sample:.{12 if dimension.step else _digits(dimension)}g}")  # For people, who copy them.
        return rounded if dimension.low <= rounded <= dimension.high else sample

    return {each.key: value(each) for each in search.space}


def _digits(dimension: Dimension) -> int:
    """Four, and one more for each that the bounds have in common."""
    size, width = max(abs(dimension.low), abs(dimension.high)), dimension.high - dimension.low
    return 4 + max(math.ceil(math.log10(size / width) - 0.5), 0) if width > 0 else 17


def _told(search: Search, trial: Trial, distributions: dict[str, BaseDistribution]) -> optuna.trial.FrozenTrial:
    """A failed trial counts as pruned before its first value, so that the sampler moves away from it."""
    params = {
        each.key: list(map(repr, each.choices)).index(repr(trial.params[each.key]))
        if each.choices
        else trial.params[each.key]
        for each in search.space
    }
    state = {"COMPLETE": TrialState.COMPLETE, "RUNNING": TrialState.RUNNING}.get(trial.state, TrialState.PRUNED)
    last = {round(x * 1000): value for x, value in trial.curve[-1:]}  # Optuna takes no fraction of an epoch.
    return create_trial(
        state=state,
        value=trial.value if trial.state == "COMPLETE" else None,
        params=params,
        distributions=distributions,
        intermediate_values=last if trial.state == "PRUNED" else {},
    )
