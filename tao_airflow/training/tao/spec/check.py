"""Refuses a job whose spec or TAO command would fail in the pod."""

import re
from collections.abc import Iterator
from typing import Any

from tao_airflow.job.checks import RANK_VARIABLES
from tao_airflow.job.command import SCRIPT_KEYS
from tao_airflow.job.documents.formats import dump_document
from tao_airflow.job.documents.nested import holds_unresolved, pointer_of, walk
from tao_airflow.job.documents.pointers import MISSING, get_at
from tao_airflow.job.documents.validation import raise_if_errors
from tao_airflow.job.model import TaoJob
from tao_airflow.job.overlay import main_container_entries
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.spec.interpolation import references
from tao_airflow.training.tao.spec.prepare import (
    PLACEHOLDER,
    UNBOUND,
    action_folder,
    aligned,
    call_with_spec,
    prepare_spec,
    with_overrides,
)
from tao_airflow.training.tao.spec.review import review
from tao_airflow.training.tao.spec.usage import used_locations

# With the supporting files, it must fit the 1 MiB of a ConfigMap.
MAX_SPEC_BYTES = 256 * 1024
_REQUIRED_VARIABLE = re.compile(r"""(?<!\\)\$\{\s*oc\.env:\s*["']?(\w+)["']?\s*\}""")
_MAX_WARNINGS = 10
_ALWAYS_SET = {"TAO_JOB_ID", "TAO_RESULTS_ROOT", "HOME", "HOSTNAME", "PATH", *RANK_VARIABLES}


def check_spec(job: TaoJob, *, draft: bool = False) -> None:
    """Raise InvalidInput for a spec on which the action would fail. A draft is spared what site defaults may mend."""
    errors = list(dotted_keys(job.spec))
    decisive = [job.command, job.action, job.image, job.gpu_spec_key, job.spec_file]
    if not draft or (job.command and not holds_unresolved(decisive)):
        if job.spec is None and not job.spec_file:
            errors += _needs_of_a_spec(job)
        elif isinstance(job.spec, dict):
            errors += _missing_values(job, job.spec)
        errors += _checkpoint_without_epochs(job)
        invocation = invocation_of(job)
        if invocation and invocation.release.certain and not holds_unresolved(job.tao_version):
            errors += review(job, invocation, draft=draft).mistakes
    if job.spec is not None and not draft:
        errors += [*_unset_variables(job), *_lost_results(job), *_too_large(job)]
    raise_if_errors("The spec", errors)


def spec_warnings(job: TaoJob) -> list[str]:
    """For a job that has passed `check_spec`."""
    if not (invocation := invocation_of(job)):
        return []
    found = review(job, invocation)
    if invocation.release.certain or not found.mistakes:
        return found.warnings
    lead = f"TAO {invocation.release.version} would refuse this job. It runs, since its TAO version is not known:"
    return [" ".join([lead, *found.mistakes[:_MAX_WARNINGS]])]


def _checkpoint_without_epochs(job: TaoJob) -> Iterator[str]:
    invocation, choice = invocation_of(job), job.checkpoint
    if (choice == "best" or isinstance(choice, int)) and not (invocation and invocation.trains):
        yield (
            f"checkpoint is {choice}, which only a TAO training can tell. "
            "Give a pattern in the results instead, such as checkpoints/*.ckpt."
        )


def dotted_keys(spec: Any) -> Iterator[str]:
    for at, _ in walk(spec):
        if at and isinstance(at[-1], str) and "." in at[-1]:
            head, _, tail = pointer_of(at[-1:]).partition(".")
            yield (
                f"{pointer_of(('spec', *at[:-1]))} has the dotted key {head}.{tail}, which TAO takes for one name. "
                f"Nest it: {{{head}: {{{tail}: ...}}}}."
            )


def _needs_of_a_spec(job: TaoJob) -> Iterator[str]:
    for at, text in walk({key: getattr(job, key) for key in (*SCRIPT_KEYS, "env_vars")}):
        if isinstance(text, str) and "config_path" in PLACEHOLDER.findall(text):
            yield f"{pointer_of(at)} uses {{config_path}}, but the job has no spec. Add spec or spec_file."
    if job.gpu_spec_key:
        yield "gpu_spec_key points into a spec, but the job has none. Add spec or spec_file, or remove the key."


def _missing_values(job: TaoJob, spec: dict[Any, Any]) -> Iterator[str]:
    # What the job fills in does not depend on its shape, which a draft may not know yet.
    spec = with_overrides(job, aligned(job, spec, UNBOUND["results_dir"], gpus=1, nodes=1), UNBOUND)
    pending = used_locations(job, spec)
    seen = set(pending)
    for at in pending:
        value = get_at(spec, at)
        if isinstance(value, str) and value == MISSING:
            yield (
                f"{pointer_of(('spec', *at))} is still ???, and {job.action} needs it. "
                "Give it a value, or null for none."
            )
        elif isinstance(value, str):
            fresh = [target for target in references(value, at) if target not in seen]
            seen.update(fresh)
            pending += fresh


def _unset_variables(job: TaoJob) -> Iterator[str]:
    if main_container_entries(job.pod_overlay, "envFrom"):
        return
    overlaid = {str(entry.get("name")) for entry in main_container_entries(job.pod_overlay, "env")}
    known = _ALWAYS_SET | overlaid | job.secrets.keys() | job.env_vars.keys()
    for at, value in walk(job.spec, ("spec",)):
        for name in _REQUIRED_VARIABLE.findall(value) if isinstance(value, str) else ():
            if name not in known:
                yield (
                    f"{pointer_of(at)} reads the variable {name}, which is in neither secrets nor env_vars. "
                    f"Add it to one of them, or give a default: ${{oc.env:{name},default}}."
                )


def _lost_results(job: TaoJob) -> Iterator[str]:
    call = call_with_spec(job)
    folder = call and action_folder(job, call, UNBOUND)
    if call and folder and folder.startswith("/") and "{" not in folder:
        mount = job.mount_of(folder)
        if not mount or not mount.durable or mount.read_only:
            yield (
                f"{call.action} would write to {pointer_of([folder])}, which is on no writable volume, "
                "so its results would be lost. "
                "Remove that results_dir from the spec or command, or start it with {results_dir}."
            )


def _too_large(job: TaoJob) -> Iterator[str]:
    size = len(dump_document(prepare_spec(job, UNBOUND), job.config_format).encode())
    if size > MAX_SPEC_BYTES:
        yield f"it takes {size // 1024} KiB, and the limit is {MAX_SPEC_BYTES // 1024} KiB. Put bulk data on a volume."
