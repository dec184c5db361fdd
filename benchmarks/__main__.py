"""Measures tao_airflow, the stock KubernetesJobOperator and kubectl side by side. See docs/performance.md."""

import argparse
import asyncio
import dataclasses
import json
import os
import platform
import resource
import shutil
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.figures import Figure, table

CASES = (
    "imports",
    "latency",
    "fleet",
    "takeover",
    "gate",
    "joining",
    "sharing",
    "teams",
    "shipping",
    "data",
    "big_log",
    "recovery",
    "trainers",
    "step_rates",
    "sweep",
    "gpus",
    "usage",
    "clusters",
    "model_upload",
)
FOLDER = Path(".bench").resolve()


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB; Python {platform.python_version()}, "
        f"Airflow {version('apache-airflow')}, cncf provider {version('apache-airflow-providers-cncf-kubernetes')}"
    )


def isolate() -> None:
    """Before Airflow or the Kubernetes client is imported, which read these."""
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "KUBE", "TAO_"))]:
        del os.environ[name]
    os.environ.update(AIRFLOW_HOME=str(FOLDER / "own"), KUBECONFIG=str(FOLDER / "no-kubeconfig"))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the benchmark itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    isolate()
    figures: list[Figure] = []
    for case in arguments.cases or CASES:
        print(f"\n{case}", flush=True)
        folder = FOLDER / case
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        found = asyncio.run(import_module(f"benchmarks.{case}").measure(folder, arguments.quick))
        (folder / "samples.json").write_text(json.dumps([dataclasses.asdict(each) for each in found], indent=2))
        print(table(found), flush=True)
        figures += found
    (FOLDER / "results.md").write_text(f"{machine()}\n\n{table(figures)}\n")
    print(f"\n{machine()}\nThe table, the samples and the logs are in {FOLDER}.")


if __name__ == "__main__":
    main()
