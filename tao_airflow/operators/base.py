"""What all our tasks share: their arguments, and how they hand over to their steps."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context

from tao_airflow.addresses import SAVED_LINK
from tao_airflow.compat.operators import bundle_path, is_being_unmapped, with_defaults
from tao_airflow.configuration import airflow_option, read_settings
from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.credential_lint import find_credentials, scrub
from tao_airflow.job.documents.nested import is_unresolved
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.state.ids import check_id

if TYPE_CHECKING:
    from jinja2 import Environment

    from tao_airflow.engine.planning import Plan
    from tao_airflow.operators.steps.steps import Steps

Callbacks = Callable[[Any], object] | Sequence[Callable[[Any], object]] | None
_RETRIES, _RETRY_DELAY = 2, timedelta(seconds=10)
RETRY_DEFAULTS = {"retries": _RETRIES, "retry_delay": _RETRY_DELAY}


class TaoTask(BaseOperator):
    """`retries` only let a task take up its work after a lost worker. They never train again."""

    template_ext = ()
    ui_color = "#c8e6a0"
    deferrable = False
    cancel_on_kill = False
    _success_stops = True
    _execution: "Steps | None" = None
    _signalled = False
    _unrolls_return_value: bool | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The plugin gives its link to our own classes, by their names."""
        super().__init_subclass__(**kwargs)
        is_ours = cls.__module__.startswith("tao_airflow.")
        if not is_ours and isinstance(links := cls.operator_extra_links, list | tuple) and SAVED_LINK not in links:
            cls.operator_extra_links = (*links, SAVED_LINK)

    def __init__(self, *, retries: int = _RETRIES, retry_delay: timedelta = _RETRY_DELAY, **kwargs: Any) -> None:
        super().__init__(retries=retries, retry_delay=retry_delay, **kwargs)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        return with_defaults(super().partial(**kwargs), kwargs, **RETRY_DEFAULTS)

    def _resolve_absent_results_to_none(self) -> None:
        """Airflow takes an XCom of None for a missing one, and fails its reader unless the writer has this flag."""
        self._unrolls_return_value = self.multiple_outputs
        self.multiple_outputs = self.multiple_outputs or not is_being_unmapped(self)

    def render_template_fields(self, context: Context, jinja_env: "Environment | None" = None) -> None:
        self._restore_multiple_outputs()  # This is the task that runs, and for that the flag means more.
        super().render_template_fields(context, jinja_env)

    def _restore_multiple_outputs(self) -> None:
        if self._unrolls_return_value is not None:
            self.multiple_outputs = self._unrolls_return_value

    async def _run(self, steps: "Steps") -> Any:
        """After a deferral this starts again from the top, and the store tells it what is done."""
        raise NotImplementedError

    def _time_limit(self) -> float | None:
        return self.execution_timeout.total_seconds() if self.execution_timeout else None

    def execute(self, context: Context) -> Any:
        return self.execute_complete(context)

    def execute_complete(
        self, context: Context, event: dict[str, Any] | None = None, began: float | None = None
    ) -> Any:
        # Loaded here, so that parsing a DAG loads no Kubernetes client.
        from tao_airflow.operators.steps.execution import WaitPolicy  # noqa: PLC0415
        from tao_airflow.operators.steps.steps import Steps  # noqa: PLC0415

        self._restore_multiple_outputs()
        policy = WaitPolicy(self.deferrable, self.cancel_on_kill, self._success_stops, self._time_limit())
        steps = self._execution = Steps(self, policy, context, began)
        if self._signalled:
            steps.signalled()
        return steps.run(lambda: self._run(steps), event)

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """Airflow's OpenLineage provider calls this, also for a task that has failed."""
        if not self._execution or not self._execution.ended:
            return None
        from tao_airflow.operators.steps.lineage import lineage_of  # noqa: PLC0415

        return lineage_of(self, self._execution.ended)

    def on_kill(self) -> None:
        self._signalled = True  # The signal may come before there is an execution to tell.
        if self._execution:
            self._execution.signalled()


class JobIdOperator(TaoTask):
    template_fields = ("job_id",)

    def __init__(self, *, job_id: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        if not is_unresolved(job_id) and not is_being_unmapped(self):
            check_id(job_id)


class JobSpecOperator(TaoTask):
    template_fields = ("job", "overrides", "kubernetes_conn_id")
    template_fields_renderers = {"job": "json", "overrides": "json"}  # noqa: RUF012
    _job_runs = True  # As it is given, and is not only what other jobs are made from.
    _job_is_optional = False

    def __init__(
        self, *, job: Any, overrides: Any = None, kubernetes_conn_id: Any = "kubernetes_default", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        # Airflow knows a mapped XCom by its identity, and would render a copy.
        self.job, self.overrides = (job, overrides) if is_being_unmapped(self) else (_plain(job), _plain(overrides))
        self.kubernetes_conn_id = kubernetes_conn_id
        self._unredacted: dict[str, Any] = {}
        self._draft: dict[str, Any] | None = None
        if job is None and self._job_is_optional:
            return
        if not is_being_unmapped(self) and (self.get_dag() or not isinstance(self.job, str)):
            with about(f"Task {self.task_id}"):
                self._draft = load_draft(
                    self.job,
                    base=self._folder,
                    folders=self._folders(),
                    overrides=self.overrides or {},
                    runs=self._job_runs,
                )

    def render_template(
        self, content: Any, context: Context, jinja_env: "Environment | None" = None, seen_oids: set[int] | None = None
    ) -> Any:
        rendered = _plain(content)
        # Native rendering would make a number of the plain text "007".
        is_plain_text = isinstance(rendered, str) and not is_unresolved(rendered)
        if not is_plain_text and id(content) not in (seen_oids or ()):
            if isinstance(rendered, str):
                # Jinja would take the `{#` of `${#array}` for a comment. No job can hold a NUL.
                jinja_env = (jinja_env or self.get_template_env()).overlay(comment_start_string="\0")
            rendered = _plain(super().render_template(rendered, context, jinja_env, seen_oids))
        for field in self.template_fields:
            # Airflow stores and shows what is rendered. The lint refuses the job once the task runs.
            if content is getattr(self, field) and find_credentials(rendered):
                self._unredacted[field] = rendered
                return scrub(rendered)
        return rendered

    async def _plan(self, steps: "Steps") -> "Plan":
        return await steps.checks.plan(self._load(steps.context), self._conn_id)

    @property
    def _conn_id(self) -> str:
        if not isinstance(self.kubernetes_conn_id, str) or not self.kubernetes_conn_id.strip():
            raise InvalidInput(
                f"kubernetes_conn_id is {self.kubernetes_conn_id!r}, and must be a Connection's id. "
                "Check the task or the template that gives it."
            )
        return self.kubernetes_conn_id.strip()

    def _load(self, context: Context) -> TaoJob:
        return load_job(
            self._unredacted.get("job", self.job),
            base=self._folder,
            folders=self._folders(bundle_path(context) or self._folder),
            defaults=read_settings().job_defaults,
            overrides=self._overrides_in(context),
            changes=self._changes(),
            environ=os.environ,
            runs=self._job_runs,
            find_runtime=self._find_runtime,
        )

    def _find_runtime(self, kind: str, namespace: str | None, name: str, clusters: list[str]) -> dict[str, Any] | str:
        from tao_airflow.kube.training_runtimes import runtimes_at  # noqa: PLC0415
        from tao_airflow.state.lease import Host  # noqa: PLC0415

        return runtimes_at(self._conn_id, read_settings(), Host.WORKER)(kind, namespace, name, clusters)

    def _overrides_in(self, context: Context) -> Any:
        return self._unredacted.get("overrides", self.overrides) or {}

    def _changes(self) -> dict[str, Any]:
        return {}

    @property
    def _folder(self) -> Path:
        return Path(self.dag.fileloc).parent if self.get_dag() else Path.cwd()

    def _folders(self, bundle: Path | None = None) -> list[Path] | None:
        """While a DAG is parsed, its bundle is known only if it is the DAGs folder."""
        root = bundle or Path(airflow_option("core", "dags_folder")).expanduser()
        if not self._folder.is_relative_to(root):
            if not bundle:
                return None
            root = self._folder
        return [root.parent if root.is_file() else root, *map(Path, read_settings().job_folders)]


def _plain(value: Any) -> Any:
    """What Airflow can store and show."""
    if isinstance(value, TaoJob):
        return value.to_dict()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
