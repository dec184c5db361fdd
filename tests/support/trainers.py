"""The real trainers from PyPI, laid over the Python and PyTorch of TAO's environment, which has transformers 4."""

import re
import subprocess
from pathlib import Path

from tao_airflow_sandbox import cache, images
from tao_airflow_sandbox.real_tao import environment
from tests.support.waiting import eventually

SCRIPTS = Path(__file__).parents[1] / "trainers" / "scripts"
PACKAGES = {
    "common": ("accelerate==1.16.0", "lightning==2.6.6", "psutil==7.2.2", "pip==25.2"),
    "transformers-5": (
        *("transformers==5.27.1", "tokenizers==0.23.3", "huggingface-hub==2.8.0", "httpx2==2.18.4"),
        *("httpcore2==2.18.4", "truststore==0.10.5", "typer==0.31.1", "annotated-doc==0.0.7", "shellingham==1.5.4"),
        *("rich==15.0.0", "markdown-it-py==4.4.0", "mdurl==0.1.2", "pygments==2.21.1"),
    ),
    "writers": (
        *("deepspeed==0.20.4", "hjson==3.1.0", "msgpack==1.2.4", "ninja==1.13.2", "py-cpuinfo==9.0.0"),
        *("keras==3.16.0", "namex==0.1.0", "orbax-checkpoint==0.12.13", "jax==0.12.2", "jaxlib==0.12.2"),
        *("etils==1.15.0", "humanize==4.17.0", "opt-einsum==3.4.0", "prometheus-client==0.27.0", "simplejson==4.3.0"),
        *("tensorstore==0.1.87", "uvloop==0.24.0", "zipp==4.1.2"),
    ),
    "jax": ("jax==0.12.2", "jaxlib==0.12.2", "opt-einsum==3.4.0"),
    "tensorflow": (
        *("tensorflow-cpu==2.22.1", "astunparse==1.6.3", "flatbuffers==26.12.11", "gast==0.7.0"),
        *("google-pasta==0.2.0", "opt-einsum==3.4.0", "wrapt==2.5.2", "keras==3.16.0", "namex==0.1.0"),
        *("rich==15.0.0", "markdown-it-py==4.4.0", "mdurl==0.1.2", "pygments==2.21.1"),
    ),
}


def installed(name):
    prefix = environment.prefix()

    def install(folder):
        options = ["--quiet", "--no-deps", "--compile-bytecode", "--python", prefix / "bin/python", "--target", folder]
        subprocess.run([prefix / "bin/uv", "pip", "install", *options, *PACKAGES[name]], check=True)

    return cache.cached(f"trainers-{name}", [prefix.name, *PACKAGES[name]], install)


def folders(transformers):
    return [installed(name) for name in ["transformers-5"] * (transformers == 5) + ["common"]]


def job(transformers=5, **variables):
    """The keys of a job whose image has them, and whose code is the scripts."""
    path = ":".join(f"{images.CACHE_MOUNT}/{folder.name}" for folder in folders(transformers))
    variables = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}
    return {"image": images.TAO, "code": str(SCRIPTS), "nccl_probe": False, "env_vars": variables}


def wait_until_frozen(pid):
    def states():
        return {each.read_text().rpartition(") ")[2][0] for each in Path(f"/proc/{pid}/task").glob("*/stat")}

    eventually(lambda: states() == {"T"}, interval=0.001)


def steps_in(path):
    return [int(line) for line in path.read_text().splitlines()] if path.exists() else []


def weights_in(log):
    return set(re.findall(r"weights \w+ of \d+ ranks", log))
