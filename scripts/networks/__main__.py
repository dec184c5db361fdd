"""Writes one file for each network, with the keys, types and defaults of its actions in every version."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from tao_airflow.training.tao.networks.catalog import DATA
from tao_airflow.training.tao.networks.versions import VERSIONS
from tao_airflow_sandbox.cache import cached
from tao_airflow_sandbox.real_tao import environment

WHEELS = {"pyt": "nvidia-tao-pytorch", "deploy": "nvidia-tao-deploy"}


def unpacked(project: str, version: str) -> Path:
    def download(folder: Path) -> None:
        target = ["--python-version", "3.12", "--platform", "manylinux1_x86_64", "--only-binary", ":all:"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *target, "--dest", folder]
        subprocess.run([*pip, f"{project}=={version}"], check=True)
        wheel = next(folder.glob("*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.endswith((".py", ".txt", ".json"))])
        wheel.unlink()

    return cached(f"{project}-{version}", [], download)


def read_wheel(image: str, version: str) -> dict[str, Any]:
    """The actions of each network. Up to 6.x the config classes lie in nvidia-tao-core."""
    package = unpacked(WHEELS[image], version) / WHEELS[image].replace("-", "_")
    reader = [environment.prefix() / "bin/python", "-I", Path(__file__).with_name("read_wheels.py")]
    command = [*reader, package, unpacked("nvidia-tao-core", version)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def service_facts(network: str) -> dict[str, Any]:
    """The main metric and the keys that name data, as NVIDIA's own service is configured with them."""
    folder = unpacked("nvidia-tao-core", VERSIONS[0]) / "nvidia_tao_core/microservices/handlers/network_configs"
    # A network with several tasks has a file for each.
    files = sorted(folder.glob(f"{network}.config.json")) or sorted(folder.glob(f"{network}_*.config.json"))
    configs = [json.loads(path.read_text()) for path in files]
    inputs: dict[str, list[str]] = {}
    for config in configs:
        for action, keys in config.get("data_sources", {}).items():
            inputs[action] = sorted({*inputs.get(action, ()), *keys})
    return {"metric": configs[0]["metrics"]["monitoring_metric"] if configs else None, "inputs": inputs}


class Sections:
    """Numbers each distinct section, since versions and actions share nearly all of them."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def add(self, fields: dict[str, Any]) -> int:
        text = compact({key: [self.numbered(kind), *rest] for key, (kind, *rest) in fields.items()})
        return self.numbers.setdefault(text, len(self.numbers))

    def numbered(self, kind: Any) -> Any:
        if isinstance(kind, str):
            return kind
        return [kind[0], self.add(kind[1])] if kind[0].startswith("section") else list(map(self.numbered, kind))


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def document(network: str, wheels: dict[str, dict[str, Any]]) -> str:
    """JSON with one line for each image and each section, so that a new version is a readable change."""
    sections, images = Sections(), []
    # From the oldest, so that a new version only adds sections.
    for tag, wheel in reversed(wheels.items()):
        if actions := wheel.get(network):
            numbered = {
                name: action | ({"spec": sections.add(action["spec"])} if "spec" in action else {})
                for name, action in actions.items()
            }
            images.append(f'"{tag}":{compact(numbered)}')
    head = ",\n".join(f'"{key}":{compact(value)}' for key, value in service_facts(network).items())
    return '{{{},\n"images":{{\n{}}},\n"sections":[\n{}]}}\n'.format(
        head, ",\n".join(images), ",\n".join(sections.numbers)
    )


def main() -> None:
    wheels = {f"{version}-{image}": read_wheel(image, version) for version in VERSIONS for image in WHEELS}
    networks = {network for tag, wheel in wheels.items() if tag.endswith("-pyt") for network in wheel}
    for old in DATA.glob("*.json"):
        old.unlink()
    for network in networks:
        (DATA / f"{network}.json").write_text(document(network, wheels))
    print(f"Wrote {len(networks)} networks of TAO {', '.join(VERSIONS)} to {DATA}")


if __name__ == "__main__":
    main()
