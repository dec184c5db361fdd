"""Whether two jobs would do the same work, and what can keep that from being known. No value is ever quoted."""

import base64
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tao_airflow.job.documents.nested import pointer_of, to_plain, walk
from tao_airflow.job.model import TaoJob
from tao_airflow.job.requirements import asks_for_packages
from tao_airflow.loading.shipping.function import CALL_FILE
from tao_airflow.pod.facts import digest_in
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of
from tao_airflow.transfers.reads import paths_in, unlisted_reads

# Any other key counts, so that a new one is safe.
_LABELS = ("name", "tags", "parent_job", "tracking", "cache", "allow_literals", "spec_file", "team")
_WHERE_AND_WHEN = (
    *("cpu", "memory", "max_memory", "shm_size", "master_port", "nccl_probe", "clusters", "namespace", "queue"),
    *("min_driver_version", "min_cuda_version", "min_container_toolkit_version", "image_pull_secret"),
    *("node_selector", "tolerations", "priority", "priority_class", "ttl_seconds_after_finished", "infra_retries"),
    *("queue_timeout", "run_timeout", "stall_timeout", "progress_timeout", "idle_timeout", "start_timeout"),
    "grace_period",
)
_COMPARED_OTHERWISE = ("image", "code", "secrets", "results_root", "results_dir", "supporting_files")
_MOMENT = re.compile(
    r"(?<!\d)20\d\d[-/]?\d\d[-/]?\d\d(?:[T_ -]?\d\d[:-]?\d\d[:-]?\d\d(?:\.\d+)?(?:\+00:?00|Z)?)?(?!\d)"
)
_MAX_NAMED = 6


def definition_of(attempt: Attempt) -> dict[str, str]:
    """What is known of its work without a pod, by the names under which a change is told."""
    job, skipped = job_of(attempt), (*_LABELS, *_WHERE_AND_WHEN, *_COMPARED_OTHERWISE)
    fields = {name: to_plain(getattr(job, name)) for name in TaoJob.model_fields if name not in skipped}
    fields |= {"secrets": sorted(job.secrets), "supporting_files": _supporting_files(job), "team": attempt.team}
    fields |= {"namespace": attempt.namespace, "the cluster": repr(attempt.cluster) * bool(job.mounts)}
    fields["the code"] = attempt.code and attempt.code.sha256
    texts = defaultdict[str, str](str)
    for name, value in fields.items():
        for at, leaf in walk(value, (name,)) if isinstance(value, dict) else [((name,), value)]:
            if not isinstance(leaf, dict) or (not leaf and len(at) > 1):
                texts[pointer_of(at)] += _without_own_folder(job, repr((at, leaf)))
    place = job.results_dir or job.results_root or ""
    steady = _MOMENT.sub("{date}", place.replace(attempt.origin.run_id, "{run}") if attempt.origin else place)
    return {**texts, "results_dir" if job.results_dir else "results_root": steady}


def _without_own_folder(job: TaoJob, text: str) -> str:
    return re.sub(re.escape(job.results_dir) + r"(?![-\w.])", "{results_dir}", text) if job.results_dir else text


def _supporting_files(job: TaoJob) -> dict[str, Any]:
    """Where a function stands in its file, and where that file is checked out, changes nothing."""
    files: dict[str, Any] = dict(job.supporting_files)
    if CALL_FILE in files:
        call = json.loads(base64.b64decode(files[CALL_FILE]))
        files[CALL_FILE] = json.dumps(call | {"file": "", "pieces": [each["lines"] for each in call["pieces"]]})
    return files


def image_of(attempt: Attempt) -> str | None:
    """A name with a digest is trusted first, since a runtime may report another of the same image's digests."""
    return digest_in(attempt.job["image"]) or attempt.preparation.image_digest


def changes(old: Attempt, new: Attempt) -> list[str]:
    """The names of all that differs, or is not known to be the same."""

    def state(attempt: Attempt) -> dict[str, Any]:
        known = attempt.preparation
        found: dict[str, Any] = {f"the data {each.source}": each.fingerprint or object() for each in known.data}
        # A folder with its job's name changes with the text that names it.
        found |= {f"the files in {path}": maker for path, maker in known.makers.items() if not path.endswith(maker)}
        if asks_for_packages(job_of(attempt).requirements):
            found["the versions of the requirements"] = known.pins_digest or object()
        return {"the image": image_of(attempt) or object(), **found, **definition_of(attempt)}

    before, now = state(old), state(new)
    names = [name for name in now | before if before.get(name) != now.get(name)]
    return [name for name in names if not any(name.startswith((f"{other}[", f"{other}.")) for other in names)]


def describe(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)


def doubts(attempt: Attempt) -> Iterator[str]:
    """Sentences on what it may depend on that cannot be compared."""
    job, data = job_of(attempt), attempt.preparation.data
    if job.resume or attempt.resumes or attempt.resumed_from:
        yield "It goes on from an earlier model."
    for each in data:
        if not each.fingerprint:
            yield f"{each.source} has no fingerprint."
    if job.inputs and not data:
        yield "Its inputs have no fingerprints."
    yield from unlisted_reads(job, [*(each.source for each in data), *attempt.preparation.makers])
    for at, value in walk(job.pod_overlay, ("pod_overlay",)):
        if at[-1] in ("configMap", "configMapRef", "configMapKeyRef"):
            yield "Its pod_overlay names a ConfigMap, whose content is not compared."
        elif at[-1] in ("image", "reference") and isinstance(value, str) and not digest_in(value):
            yield f"Its pod_overlay has the image {value}, whose digest is not known. Add the digest."


def named_folders(job: TaoJob) -> list[str]:
    """The paths on volumes that its texts name, and those around them, but for its own results."""
    texts = [job.command, job.pre_commands, job.post_commands, job.env_vars, job.spec, _supporting_files(job)]
    found = set()
    for path in paths_in(texts):
        while job.volume_of(path) and path not in found:
            found.add(path)
            path = posixpath.dirname(path)
    return sorted(path for path in found if path != job.results_dir)
