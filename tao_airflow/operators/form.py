"""A trigger form: whoever starts a DAG picks one of the author's jobs and changes the fields that the author lists."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.sdk import Param, SkipMixin, XComArg
from airflow.sdk.exceptions import AirflowFailException

from tao_airflow.errors import InvalidInput
from tao_airflow.job.bundle import is_bundle
from tao_airflow.job.credential_lint import lint
from tao_airflow.job.documents.nested import to_plain
from tao_airflow.job.model import TaoJob, fit_for_json, parse_draft
from tao_airflow.loading.form import DRY_RUN, FormFields, read_form
from tao_airflow.loading.form_fields import check_unchanged, describe_fields, type_errors
from tao_airflow.loading.jobs import load_draft
from tao_airflow.operators.base import JobSpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from tao_airflow.operators.steps.steps import Steps

_KEEP = "Leave it empty to keep the job's own value."
_DRY_RUN_HELP = "Submit nothing. The first task then checks the job, and shows whether it fits and its manifests."


class ChosenJob(NamedTuple):
    """For the `job` and `overrides` arguments of a task group or operator."""

    job: XComArg
    overrides: XComArg


class TaoJobForm:
    """Give `params` to the DAG, and call `choose()` inside it.

    :param jobs: The jobs to pick from by name, each a `TaoJob`, a dict or a file's path. The first is the default.
    :param images: Images that may replace the job's.
    :param spec: Paths into the spec that may be set, such as `train.num_epochs`, each with its help text.
    :param data_paths: Paths into the spec, or pod paths of `inputs`, that may be pointed at other data; with help text.
    :param data_roots: The folders in the pod and the bucket prefixes within which every typed path must lie.
    :param max_gpus: The most GPUs per node that may be asked for. None leaves the field out.
    :param max_nodes: The most nodes that may be asked for. None leaves the field out.
    """

    def __init__(
        self,
        *,
        jobs: Mapping[str, TaoJob | Mapping[str, Any] | str | os.PathLike[str]],
        images: Sequence[str] = (),
        spec: Mapping[str, str] | None = None,
        data_paths: Mapping[str, str] | None = None,
        data_roots: Sequence[str] = (),
        max_gpus: int | None = 8,
        max_nodes: int | None = None,
    ) -> None:
        for name, value in (("jobs", jobs), ("spec", spec), ("data_paths", data_paths)):
            if not isinstance(value, Mapping | None):
                raise InvalidInput(f"The form's {name} must be a dict, not a {type(value).__name__}.")
        for name, items in (("images", images), ("data_roots", data_roots)):
            if isinstance(items, str):
                raise InvalidInput(f"The form's {name} must be a list. Put the one value in brackets.")
        self._jobs = {name: to_plain(job) for name, job in jobs.items()}
        self._help = {**(spec or {}), **(data_paths or {})}
        self._fields = FormFields(
            jobs=tuple(jobs),
            images=tuple(images),
            spec_keys=tuple(spec or ()),
            data_paths=tuple(data_paths or ()),
            data_roots=tuple(data_roots),
            max_gpus=max_gpus,
            max_nodes=max_nodes,
        )

    @property
    def params(self) -> dict[str, Param]:
        form = self._fields
        params = {"job": Param(form.jobs[0], "The job to run.", type="string", enum=list(form.jobs), title="Job")}
        if form.images:
            choices: dict[str, Any] = {"enum": [None, *form.images], "values_display": {"null": "The job's own image"}}
            params["image"] = Param(None, "The container image.", type=["null", "string"], title="Image", **choices)
        params[DRY_RUN] = Param(False, _DRY_RUN_HELP, type="boolean", title="Dry run")
        for key, title, most in (("gpu_count", "GPUs per node", form.max_gpus), ("num_nodes", "Nodes", form.max_nodes)):
            if most:
                # Airflow's number box silently drops `-1` or `two`. Within allOf, only its server sees the type.
                limits = {"type": ["null", "integer", "string"], "minimum": 1, "maximum": most}
                limits["pattern"] = f"^ *({'|'.join(map(str, range(1, most + 1)))})? *$"
                params[key] = Param(None, f"1 to {most}. {_KEEP}", title=title, section="Resources", allOf=[limits])
        for key in form.spec_keys:
            # The task checks the type. Airflow would refuse "12" for an integer, or show a box of six lines for both.
            params[key] = Param(None, f"{self._help[key]} {_KEEP}", title=key, section="Spec")
        for key in form.data_paths:
            roots = " or ".join(root for root in form.data_roots if ("://" in root) == key.startswith("/"))
            text = f"{self._help[key]} Must be under {roots}. {_KEEP}"
            params[key] = Param(None, text, type=["null", "string"], title=key, section="Data")
        return params

    def choose(self, task_id: str = "choose_job", **operator_arguments: Any) -> ChosenJob:
        """Add the task that checks what was typed. For the dry run, give it the job's `kubernetes_conn_id`."""
        task = _ChooseJobOperator(task_id=task_id, jobs=self._jobs, fields=self._fields, **operator_arguments)
        return ChosenJob(job=task.output["job"], overrides=task.output["overrides"])  # type: ignore[index]


class _ChooseJobOperator(JobSpecOperator, SkipMixin):
    template_fields = ("kubernetes_conn_id",)  # type: ignore[assignment]
    custom_operator_name = "TaoJobForm"

    def __init__(self, *, jobs: dict[str, Any], fields: FormFields, **kwargs: Any) -> None:
        super().__init__(job="{{ params.job }}", **{**kwargs, "multiple_outputs": True})
        self.jobs = jobs
        self.fields = fields
        XComArg.apply_upstream_relationship(self, jobs)
        dag = self.get_dag()
        self.declared = sorted({*self.params, *(dag.params if dag else ())})
        drafts = {name: self._draft_of(job) for name, job in jobs.items()}
        self._drafts = [draft for draft in drafts.values() if draft]
        self._refusal: str | None = None
        for draft in self._drafts:
            check_unchanged(draft, fields)
        for key, text in describe_fields(drafts, fields).items():
            if dag and key in dag.params and (param := dag.params.get_param(key)).description:
                param.description = param.description.replace(_KEEP, text)

    def _draft_of(self, job: Any) -> TaoJob | None:
        # The overrides come from this task's own output, so they are as unknown now as any XCom.
        fields = load_draft(job, base=self._folder, overrides=self.output)
        return parse_draft(fields) if fields and not is_bundle(fields) else None

    def execute(self, context: Context) -> dict[str, Any]:
        typed = {key: value for key, value in context["params"].items() if key in self.declared}
        typed |= context["dag_run"].conf or {}
        try:
            name, overrides = read_form(
                typed, self.fields, other_keys=self.declared, check=partial(self._take, context)
            )
        except InvalidInput as error:
            self._refusal = str(error)
            if not typed.get(DRY_RUN):
                with suppress(Exception):  # Whatever keeps it out of the list must not hide the reason.
                    super().execute(context)
            raise AirflowFailException(str(error)) from None
        self.overrides = overrides
        self.log.info("Chose the job %s with the overrides %s", name, overrides)
        if typed.get(DRY_RUN):
            # The job is not handed on, so nothing can launch it whatever the trigger rules of later tasks.
            super().execute(context)
            self.skip(context["ti"], self.get_flat_relatives(upstream=False))
            return {}
        return {"job": self.job, "overrides": overrides}

    def _take(self, context: Context, name: str, overrides: dict[str, Any]) -> list[str]:
        """Makes that job this task's, and returns what is wrong with the overrides for it."""
        try:
            # The author's text is rendered here, because what arrives by XCom is never rendered.
            lint(job := self.render_template(self.jobs[name], context))
            draft = self._draft_of(job)
        except InvalidInput as error:
            return [str(error)]
        self.job = fit_for_json(job) if isinstance(job, dict) else job
        return type_errors(draft, overrides, self._drafts) if draft else []

    async def _run(self, steps: Steps) -> None:
        if self._refusal is None:
            await steps.checks.dry_run(self._load(steps.context), self._conn_id)
            return
        try:
            job = self._load(steps.context)
        except InvalidInput:  # It is not whole without what was typed.
            job = TaoJob(name="refused", image="none", command="none", results_root="s3://none")
        await steps.checks.record_refused_input(job, self.kubernetes_conn_id, self._refusal)
