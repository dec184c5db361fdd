"""Real pip and real wheels, for pods that have no route out."""

import subprocess
import sys

from tao_airflow_sandbox import cache

# Each is downloaded alone, so that there are two versions to choose from.
WHEELS = ("tabulate==0.9.0", "python-dateutil==2.9.0.post0", "six==1.16.0", "six==1.17.0", "flit-core==3.12.0")
OLDEST_PIP, USUAL_PIP = "22.2", "25.2"


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


def wheels():
    def download(folder):
        for each in WHEELS:
            _pip("download", "--only-binary", ":all:", "--dest", folder, each)

    return cache.cached("wheels", WHEELS, download)


def wheel(name):
    [found] = wheels().glob(f"{name}-*.whl")
    return found


def pip(version=USUAL_PIP):
    """A folder for PYTHONPATH."""
    return cache.cached("pip", [version], lambda folder: _pip("install", "--target", folder, f"pip=={version}"))
