"""Before a job takes its GPUs, a pod without any proves its remote inputs and fills its claims."""

import re

from msgspec.structs import replace

from tao_airflow.lifecycle.helpers import output_of
from tao_airflow.lifecycle.preliminaries import run_preliminary
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.model.job import TaoJob
from tao_airflow.model.run import Outcome, Run
from tao_airflow.rules.helper_jobs import for_transfers
from tao_airflow.rules.transfers import staging_command, without_inputs

# By the word with which fetch.sh reports each fault.
_REMEDIES = {
    "MissingInput": "Correct the address, or list the input in `optional_inputs`. A folder's address ends in a slash.",
    "InputConflict": "Give the input another path, or delete what is at this one to have it fetched again.",
    "BadArchive": "Pack it again with tar, with relative names and links that stay inside it.",
    "ClaimNotWritable": "Make the folder writable for that user, or set securityContext in `pod_overlay`.",
    "ResultsNotWritable": "Create the bucket, or give the job keys that may write there (`s3_conn_id`).",
    "FetchFailed": "Check the address, the credentials (`s3_conn_id`, HF_TOKEN, NGC_KEY), and that pods can reach it.",
}
_REPORT = re.compile(rf"tao: (Absent|{'|'.join(_REMEDIES)}): (.*)")


def needs_staging(job: TaoJob) -> bool:
    return bool(job.inputs) or job.uses_s3


async def stage(site: Site, run: Run, job: TaoJob, say: Say) -> Outcome | None:
    """Why the job must not start, if anything is missing."""
    size = {key: amount for key, amount in {"cpu": "1", "memory": "1Gi"}.items() if getattr(job, key)}
    stager = for_transfers(job, site.settings.transfer_image, staging_command(job, run.results_dir), **size)
    helper = await run_preliminary(site, run, "staging", "", lambda _: stager, say)
    assert helper.outcome
    reports = [(found[1], found[2]) for line in await output_of(site, helper) if (found := _REPORT.fullmatch(line))]
    if helper.outcome.state == "COMPLETE":
        if absent := {address for word, address in reports if word == "Absent"}:
            await site.assign(run.id, job=without_inputs(job, absent).to_dict())
        return None
    faults = [(word, text) for word, text in reports if word != "Absent"]
    if not faults or helper.outcome.state != "ERROR":
        return replace(helper.outcome, message=f"Staging the job's data failed. {helper.outcome.message}")
    remedies = dict.fromkeys(_REMEDIES[word] for word, _ in faults)
    message = " ".join(f"{text.rstrip('.')}." for _, text in faults)
    lines = helper.outcome.log_lines if faults[0][0] == "FetchFailed" else ()
    return Outcome("ERROR", faults[0][0], message, " ".join(remedies), err_class="ERR_PROGRAM", log_lines=lines)
