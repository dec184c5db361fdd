"""The chosen context of a kubeconfig, as kubectl sees it. The Kubernetes client for Python differs in several ways."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import yaml

from tao_airflow.job.documents.nested import Json

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_BEFORE_PLUGIN = ("auth-provider", "token", "tokenFile")


@dataclass(frozen=True)
class KubeContext:
    name: str
    namespace: str | None
    cluster: Json
    user: Json
    folder: Path | None  # Of the file that holds the user.

    @property
    def plugin(self) -> Json | None:
        return None if any(self.user.get(key) for key in _BEFORE_PLUGIN) else self.user.get("exec")

    @property
    def impersonation(self) -> list[tuple[str, str]]:
        values = {
            "User": [self.user.get("as")],
            "Uid": [self.user.get("as-uid")],
            "Group": self.user.get("as-groups") or (),
            **{f"Extra-{quote(key, safe='')}": extra for key, extra in (self.user.get("as-user-extra") or {}).items()},
        }
        return [(f"Impersonate-{name}", str(value)) for name, given in values.items() for value in given if value]

    def without_plugin(self, credentials: Json) -> Json:
        """A kubeconfig of this context alone, with `credentials` in the plugin's place."""
        user = {key: value for key, value in self.user.items() if key != "exec"} | credentials
        parts = {"cluster": self.cluster, "user": user, "context": {"cluster": self.name, "user": self.name}}
        return {f"{kind}s": [{"name": self.name, kind: part}] for kind, part in parts.items()}


def existing_files(paths: list[str]) -> dict[Path | None, Json]:
    files = [Path(path).expanduser().absolute() for path in paths if path]
    return {file: config for file in files if file.is_file() and (config := yaml.safe_load(file.read_bytes()))}


def choose_context(configs: dict[Path | None, Json], name: str | None) -> KubeContext:
    """The first file that sets a value, or has an entry of some name, prevails."""
    name = name or next((config["current-context"] for config in configs.values() if config.get("current-context")), "")
    if not name:
        raise ValueError("the kubeconfig names no current-context" if configs else "there is no kubeconfig")
    context, _ = _entry(configs, "context", name)
    cluster, _ = _entry(configs, "cluster", context.get("cluster"))
    user, folder = _entry(configs, "user", context.get("user"), is_required=False)
    return KubeContext(name, context.get("namespace"), cluster, user, folder)


def _entry(
    configs: dict[Path | None, Json], kind: str, name: str | None, *, is_required: bool = True
) -> tuple[Json, Path | None]:
    for file, config in configs.items():
        for entry in config.get(f"{kind}s") or ():
            if entry.get("name") == name:
                fields = entry.get(kind) or {}
                paths = {key: str(file.parent / fields[key]) for key in _FILE_KEYS if file and fields.get(key)}
                return fields | paths, file and file.parent
    if is_required:
        raise ValueError(f"the kubeconfig has no {kind} named {name!r}")
    return {}, None
