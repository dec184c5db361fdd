"""Tasks are forked from the process that runs them, so what it has imported saves each of them a second of CPU."""

_SETTINGS = """
import gc, importlib, sys

gc.set_threshold(50_000)
if {{"scheduler", "worker"}} & set(sys.argv):
    for module in {modules}:
        importlib.import_module(module)
"""
OTHERS = ["airflow.sdk.definitions.decorators", "airflow.sdk.execution_time.supervisor", "aiohttp", "kubernetes.config"]
OURS = ["tao_airflow.task_groups.job", "tao_airflow.operators.steps.steps"]


def preload(home, modules=(*OTHERS, *OURS)):
    (home / "config").mkdir(parents=True)
    (home / "config" / "airflow_local_settings.py").write_text(_SETTINGS.format(modules=modules))
