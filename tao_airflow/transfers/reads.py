"""What a job may read on its volumes without a fingerprint to show for it."""

import re
from collections.abc import Iterable, Iterator

from tao_airflow.job.documents.nested import walk
from tao_airflow.job.documents.pointers import steps
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within, normal_path
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.spec.interpolation import resolved_text
from tao_airflow.training.tao.spec.prepare import call_with_spec
from tao_airflow.training.tao.spec.usage import used_locations

_PATH = re.compile(r"(?<![\w.:/}])/[^\s'\"`,;:=|&<>()\[\]{}\\]+")
_VARYING_END = re.compile(r"/[^/]*[$*?].*")
# Such as HF_HOME, TRITON_CACHE_DIR and TMPDIR, which programs write to.
_SCRATCH_VARIABLE = re.compile(r"(?:^|_)(?:HOME|CACHE|TMP|TEMP|TMPDIR)(?:_|$)")


def paths_in(texts: object) -> set[str]:
    return {normal_path(path) for _, text in walk(texts) if isinstance(text, str) for path in _PATH.findall(text)}


def unlisted_reads(job: TaoJob, listed: Iterable[str]) -> Iterator[str]:
    """Sentences. `listed` are the paths whose state is known. Only TAO is known to read no more than it names."""
    results = job.results_dir or job.results_root or ""
    call, spec = call_with_spec(job) if (invocation := invocation_of(job)) else None, job.spec or {}
    is_plain_tao = call and call.runs_first and not job.pre_commands and not job.post_commands
    if not is_plain_tao and not job.data:
        for mount in job.mounts:
            if mount.durable and not any(is_within(mount.path, path) for path in (results, *job.inputs)):
                yield (
                    f"It may read anything on the volume at {mount.path}. List what it reads under `data`"
                    f"{', even if that is only its inputs' * bool(job.inputs)}."
                )
                return
    texts: list[object] = [job.command, job.pre_commands, job.post_commands]
    if call:
        # The folder in which a network keeps a file of its own making holds no data but what other keys name.
        own = tuple(steps(kept[0])) if invocation and (kept := invocation.network.keeps_file) else ()
        used = [at for at in used_locations(job, spec) if at[-1] != "results_dir" and tuple(at) != own]
        texts += [resolved_text(spec, at, job.env_vars) for at in used]
    else:
        texts += [spec, *(value for name, value in job.env_vars.items() if not _SCRATCH_VARIABLE.search(name))]
    known = [*listed, *job.inputs, *([job.results_dir] if job.results_dir else [])]
    for path in sorted({_VARYING_END.sub("", each) for each in paths_in(texts)} - {"", results}):
        # Whoever lists something within a folder has said which of it is read.
        is_known = any(is_within(path, top) for top in known) or any(is_within(each, path) for each in job.data)
        if (holder := job.mount_of(path)) and holder.durable and not is_known:
            yield f"It names {path}, which has no fingerprint. List what it reads under `data`."
