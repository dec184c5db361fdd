"""Runs a kubeconfig's credential plugin. The Kubernetes client would wait for it for ever, and only log its errors."""

import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec

from tao_airflow.errors import Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.kubeconfig import KubeContext

TIMEOUT_SECONDS = 15.0
_RENEW_BEFORE = timedelta(minutes=1)
_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class PluginFailed(Unavailable):
    """The plugin gave no credential."""


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Status


class ExecPlugin:
    def __init__(self, context: KubeContext, where: str) -> None:
        self._context, self._config, self._where = context, context.plugin or {}, where
        self._status = self._run()

    def token(self) -> str | None:
        expiry = self._status.expiration_timestamp
        if self._status.token and expiry and expiry.astimezone(UTC) - _RENEW_BEFORE < datetime.now(UTC):
            self._status = self._run()
        return self._status.token

    def certificate(self) -> Json:
        """As a kubeconfig's user has it; empty for a plugin that gives a token."""
        pems = {
            "client-certificate-data": self._status.client_certificate_data,
            "client-key-data": self._status.client_key_data,
        }
        return {key: base64.b64encode(pem.encode()).decode() for key, pem in pems.items() if pem}

    def _run(self) -> _Status:
        code, output, said = self._execute()
        if code:
            raise self._failure(f"exited {code}", said, "Run it there as Airflow's user to see what it lacks.")
        with suppress(msgspec.DecodeError):
            status = msgspec.json.decode(output, type=_ExecCredential).status
            if status.token or status.client_certificate_data:
                return status
        # Its output is not quoted, since that may hold a credential in another form.
        raise self._failure("printed no ExecCredential with a token or certificate", said, "Check its arguments.")

    def _execute(self) -> tuple[int, bytes, bytes | None]:
        has_person = self._config.get("interactiveMode") != "Never" and _is_on_terminal()
        try:
            process = subprocess.Popen(
                [str(word) for word in (self._config.get("command", ""), *(self._config.get("args") or ()))],
                cwd=self._context.folder,
                env=self._environment(has_person),
                stdin=None if has_person else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=None if has_person else subprocess.PIPE,
                start_new_session=not has_person,
            )
        except OSError as error:
            remedy = self._config.get("installHint") or "Install it for workers, triggerers and the API server."
            raise self._failure(f"cannot be started: {error.strerror}", None, remedy.strip()) from None
        with process:
            try:
                output, said = process.communicate(timeout=None if has_person else TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired as late:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                remedy = (
                    "It must not wait for a person to sign in. On AKS, run "
                    "`kubelogin convert-kubeconfig --login workloadidentity` (or msi, or spn)."
                )
                raise self._failure(f"gave no answer in {TIMEOUT_SECONDS:g} s", late.stderr, remedy) from None
        return process.returncode, output, said

    def _environment(self, has_person: bool) -> dict[str, str]:
        spec: Json = {"interactive": has_person}
        if self._config.get("provideClusterInfo"):
            cluster = self._context.cluster
            extensions = {each.get("name"): each.get("extension") for each in cluster.get("extensions") or ()}
            spec["cluster"] = {key: cluster[key] for key in _CLUSTER_KEYS if key in cluster}
            spec["cluster"]["config"] = extensions.get(_CLUSTER_EXTENSION)
        info = {"apiVersion": self._config.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
        own = {each["name"]: str(each["value"]) for each in self._config.get("env") or ()}
        return {**os.environ, **own, "KUBERNETES_EXEC_INFO": json.dumps(info)}

    def _failure(self, what: str, said: bytes | None, remedy: str) -> PluginFailed:
        words = " ".join((said or b"").decode(errors="replace").split())[-500:]
        quoted = f' It said: "{words}"' if words else ""
        plugin = f"The kubeconfig's credential plugin {self._config.get('command')!r} on {self._where}"
        return PluginFailed(f"{plugin} {what}.{quoted} {remedy}")


def _is_on_terminal() -> bool:
    return all(stream and hasattr(stream, "isatty") and stream.isatty() for stream in (sys.stdin, sys.stderr))
