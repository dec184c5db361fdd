"""Finds a cluster's address and credentials, from the cncf provider's Connection or the usual places. It blocks.

The provider's hook is not used: importing it costs every task more than a second, and it keeps in-cluster credentials
in a process-wide default.
"""

import hashlib
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from tao_airflow.compat.connections import find_connection, missing_connection
from tao_airflow.errors import InvalidInput, MissingConnection, Unavailable
from tao_airflow.kube.exec_plugin import ExecPlugin, PluginFailed
from tao_airflow.kube.kubeconfig import KubeContext, choose_context, existing_files
from tao_airflow.kube.proxy import proxy_for
from tao_airflow.state.sites import ClusterRef

_SOURCES = ("in_cluster", "kube_config", "kube_config_path")
_loading = threading.Lock()


class Credentials:
    def __init__(self, ref: ClusterRef, component: str, *, needs_connection: bool = False) -> None:
        """`component` names this process in errors: a file that the worker has may be missing on the triggerer."""
        found = _connection_fields(ref.conn_id)
        if found is None and (needs_connection or ref.conn_id != ClusterRef().conn_id):
            raise MissingConnection(missing_connection(ref.conn_id))
        self.from_connection, fields = found is not None, found or {}
        named = [source for source in _SOURCES if source in fields]
        if len(named) > 1:
            raise InvalidInput(f"Connection {ref.conn_id!r} sets both {' and '.join(named)}. Keep one of them.")
        path = fields.get("kube_config_path") if named else os.environ.get("KUBECONFIG")
        where = f"the {component} ({socket.gethostname()})"
        if path and not any(Path(part).expanduser().is_file() for part in path.split(os.pathsep)):
            raise Unavailable(
                f"The kubeconfig {path} does not exist on {where}. Put it there, or keep the kubeconfig itself "
                f"in Connection {ref.conn_id!r}, which workers and triggerers can all read."
            )
        try:
            paths = [] if "kube_config" in fields else (path or "~/.kube/config").split(os.pathsep)
            context = _chosen_context(fields, paths, fields.get("cluster_context") or ref.context, is_named=bool(path))
            self._plugin = ExecPlugin(context, where) if context and context.plugin else None
            with _one_at_a_time():
                self._configuration = _load(context, paths, self._plugin)
                self._configuration.verify_ssl &= "disable_verify_ssl" not in fields
                self.tls = _tls_context(self._configuration)
        except PluginFailed:
            raise
        except Exception as error:
            # A YAML error quotes the file, and with it perhaps a token.
            detail = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error)[:200]
            raise Unavailable(
                f"No usable Kubernetes credentials on {where}: {detail.rstrip('.')}. Define Connection "
                f"{ref.conn_id!r}, set KUBECONFIG (and TAO_K8S_CONTEXT), or run in a pod with a service account."
            ) from None
        self.server: str = self._configuration.host.rstrip("/")
        self.server_name: str | None = getattr(self._configuration, "tls_server_name", None)
        self.proxy = proxy_for(self.server, context.cluster.get("proxy-url") if context else None, os.environ)
        self.namespace: str | None = fields.get("namespace")
        self.job_defaults: object = fields.get("job_defaults")
        self.prices: object = fields.get("prices")
        self.authority = _authority(self.server, self.tls) if self._configuration.ssl_ca_cert else ""
        self.context_namespace = context.namespace if context else None
        self._impersonation = context.impersonation if context else []

    def headers(self) -> list[tuple[str, str]]:
        """Runs the exec plugin, or reads the token file again, when the token has expired."""
        settings = self._configuration.auth_settings().values()
        headers = {setting["key"]: setting["value"].strip() for setting in settings if setting["value"]}
        if self._plugin and (token := self._plugin.token()):
            headers = {"Authorization": f"Bearer {token}"}
        return [*headers.items(), *self._impersonation]


def _connection_fields(conn_id: str) -> dict[str, Any] | None:
    """The fields that are filled in or switched on, or None if there is no such Connection."""
    if (connection := find_connection(conn_id)) is None:
        return None
    extra = connection.extra_dejson
    given = {key: value for key, value in extra.items() if value and value not in ("false", "False")}
    return {key.removeprefix("extra__kubernetes__"): value for key, value in given.items()}


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """The Kubernetes client shares a certificate's temporary file between threads before it has written it."""
    held = _loading.acquire(timeout=5)  # One cluster's hung auth provider must not hold up the others.
    try:
        yield
    finally:
        if held:
            _loading.release()


def _chosen_context(
    fields: dict[str, Any], paths: list[str], name: str | None, *, is_named: bool
) -> KubeContext | None:
    """None stands for the pod's service account."""
    if inline := fields.get("kube_config"):
        return choose_context({None: yaml.safe_load(inline) if isinstance(inline, str) else inline}, name)
    if "in_cluster" in fields or (not is_named and not name and _is_in_pod()):
        return None
    return choose_context(existing_files(paths), name)


def _load(context: KubeContext | None, paths: list[str], plugin: ExecPlugin | None) -> Any:
    from kubernetes import client, config

    configuration = client.Configuration()
    if context is None:
        config.load_incluster_config(configuration)
    elif paths and "auth-provider" in context.user:  # It saves the tokens that it renews.
        config.load_kube_config(os.pathsep.join(paths), context.name, configuration)
    else:
        alone = context.without_plugin(plugin.certificate() if plugin else {})
        config.load_kube_config_from_dict(alone, context.name, configuration)
    return configuration


def _is_in_pod() -> bool:
    from kubernetes.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME

    return SERVICE_HOST_ENV_NAME in os.environ and Path(SERVICE_TOKEN_FILENAME).is_file()


def _tls_context(configuration: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse the CA of many older clusters.
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context


def _authority(server: str, tls: ssl.SSLContext) -> str:
    """Tells apart the clusters at one address, which each have a certificate authority of their own."""
    certificates = sorted(tls.get_ca_certs(binary_form=True))
    return hashlib.sha256(b"".join([server.encode(), *certificates])).hexdigest()[:16] if certificates else ""
