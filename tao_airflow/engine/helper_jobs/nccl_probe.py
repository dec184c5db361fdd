"""The NCCL probe: an all-reduce in the job's own image, before the job takes its GPUs."""

import hashlib
import json
import math
from functools import partial
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.jobs import nccl_probe, nccl_trials, probe_word
from tao_airflow.engine.helper_jobs.runner import output_of, run_prerequisite
from tao_airflow.job.model import TaoJob
from tao_airflow.settings import NCCL_WORKAROUND_SECONDS
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.preparation import Preparation
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn, StatusUpdate
from tao_airflow.store.store import Store

_NETWORK_REASONS = (
    Reason.NCCL_TRANSPORT,
    Reason.NCCL_START_TIMEOUT,
    Reason.NCCL_INTERFACE,
    Reason.NCCL_IMEX,
    Reason.NCCL_PEER_ACCESS,
    Reason.LOCKED_MEMORY,
)
_CHECK = (
    "Check that no NetworkPolicy blocks traffic between the job's pods, on port {port} and on the ports that NCCL "
    "picks, and that NCCL_SOCKET_IFNAME names the pods' network interface. `nccl_probe: false` skips this probe."
)


async def probe_nccl(ctx: Context, attempt: Attempt, job: TaoJob, log: LogFn) -> dict[str, str] | Outcome:
    """The settings that work, or why the job must not start."""

    def report(text: str) -> None:
        log(StatusUpdate("probe", f"NCCL probe: {text}"))

    if job.is_elastic and attempt.admission.size:
        job = job.model_copy(update={"num_nodes": attempt.admission.size})
    cache = f"nccl/{_pool(attempt, job)}"
    known = await ctx.store.query(Store.read_expendable, cache, dict[str, Any])
    if known and ctx.now() - known["at"] < _cache_seconds(ctx, known["env"]):
        report(f"passed earlier on these nodes with this image, with {_words(known['env'])}.{_warning(known['env'])}")
        return dict(known["env"])

    async def try_with(env: dict[str, str], key: str) -> tuple[Attempt, list[str]]:
        report(f"trying {_words(env)}.")
        make, preparation = partial(nccl_probe, job, ctx.settings.nccl_probe_timeout), Preparation(nccl_env=env)
        helper = await run_prerequisite(ctx, attempt, Role.NCCL_PROBE, key, make, log, preparation=preparation)
        return helper, await output_of(ctx, helper)

    tried, lines = [], list[str]()
    for number, trial in enumerate(nccl_trials(job)):
        helper, lines = await try_with(trial, str(number))
        outcome, word = helper.outcome, probe_word(lines)
        assert outcome
        if outcome.exit_code == 127 or word.startswith("NCCL_PROBE_SKIPPED"):
            report("unchecked, since the image has no python3 with PyTorch.")
            return {}
        if outcome.state == "COMPLETE":
            if trial:  # The first hang may have been one bad node, or chance.
                again, _ = await try_with({}, "again")
                if again.outcome and again.outcome.state == "COMPLETE":
                    helper, trial = again, {}
            backend = "NCCL" if "nccl" in word else "gloo (no CUDA device was visible, so NCCL itself is unchecked)"
            report(f"passed over {backend} with {_words(trial)}.{_warning(trial)}")
            if len({pod.node for pod in helper.pods.values()}) > 1:
                await ctx.store.replace_json(cache, {"at": ctx.now(), "env": trial})
            return trial
        if "HUNG" not in word and outcome.reason not in _NETWORK_REASONS:
            return outcome  # No NCCL setting mends a missing image or a wrong sum.
        tried.append(f"{_words(trial)} ({'hung' if 'HUNG' in word else 'failed'})")
    message = f"No all-reduce between two ranks succeeded. Tried: {'; '.join(tried)}."
    remedy = _CHECK.format(port=job.master_port)
    return Outcome(
        "ERROR", Reason.NCCL_PROBE_FAILED, message, remedy, err_class="ERR_INFRA", log_lines=tuple(lines[-5:])
    )


def _cache_seconds(ctx: Context, env: dict[str, str]) -> float:
    return min(ctx.settings.nccl_probe_cache, NCCL_WORKAROUND_SECONDS if env else math.inf)


def _warning(env: dict[str, str]) -> str:
    return " Warning: these settings can make training much slower. Have the network checked." * bool(env)


def _words(env: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in env.items()) or "the job's own settings"


def _pool(attempt: Attempt, job: TaoJob) -> str:
    """What decides the result: cluster, namespace (its network policies), node pool, image and NCCL settings."""
    own = {name: value for name, value in job.env_vars.items() if name.startswith(("NCCL_", "GLOO_"))}
    where = [attempt.cluster_fingerprint, attempt.namespace, job.node_selector, job.tolerations, job.pod_overlay]
    what = [job.image, job.gpu_resource, job.gpu_count > 1, job.master_port, own]
    return hashlib.sha256(json.dumps([where, what], sort_keys=True).encode()).hexdigest()[:24]
