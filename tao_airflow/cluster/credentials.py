"""Finds a cluster's address and credentials through the cncf provider. Everything here blocks."""

import os
import socket
import ssl
import threading
from pathlib import Path
from typing import Any

from tao_airflow.model.errors import InvalidInput, Unavailable
from tao_airflow.model.run import ClusterRef

_SOURCES = ("in_cluster", "kube_config", "kube_config_path")
# For in-cluster credentials the hook goes through the client's process-wide default configuration.
_loading = threading.Lock()


class Credentials:
    def __init__(self, ref: ClusterRef, role: str) -> None:
        """`role` names this process in errors: a file that the worker has may be missing on the triggerer."""
        from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
        from airflow.sdk.exceptions import AirflowNotFoundException
        from kubernetes.client import Configuration

        hook = KubernetesHook(conn_id=ref.conn_id)
        try:
            extras = {key.removeprefix("extra__kubernetes__"): value for key, value in hook.conn_extras.items()}
        except AirflowNotFoundException:
            raise InvalidInput(missing_connection(ref.conn_id)) from None
        named = any(extras.get(source) for source in _SOURCES)
        path = extras.get("kube_config_path") if named else os.environ.get("KUBECONFIG")
        where = f"the {role} ({socket.gethostname()})"
        if path and not any(Path(part).expanduser().is_file() for part in path.split(os.pathsep)):
            raise Unavailable(
                f"The kubeconfig {path} does not exist on {where}. Put it there, or keep the kubeconfig itself "
                f"in Connection {ref.conn_id!r}, which workers and triggerers can all read."
            )
        if not named and (path or ref.context):
            hook.config_file = path or "~/.kube/config"  # Otherwise the hook prefers the pod's service account.
        hook.cluster_context = extras.get("cluster_context") or ref.context or None
        if not extras.get("in_cluster"):
            hook.client_configuration = Configuration()
        try:
            with _loading:
                client = hook.get_conn()
            self._configuration: Any = client.configuration
            self.tls = _tls_context(self._configuration)
        except Exception as error:
            # A YAML error quotes the file, and with it perhaps a token.
            detail = "it is not valid YAML" if type(error).__module__.startswith("yaml") else str(error)[:200]
            raise Unavailable(
                f"No usable Kubernetes credentials on {where}: {detail.rstrip('.')}. Define Connection "
                f"{ref.conn_id!r}, set KUBECONFIG (and TAO_K8S_CONTEXT), or run in a pod with a service account."
            ) from None
        self.server: str = self._configuration.host.rstrip("/")
        self.server_name: str | None = getattr(self._configuration, "tls_server_name", None)
        self.proxy: str | None = self._configuration.proxy
        self.namespace: str | None = extras.get("namespace") or None

    def headers(self) -> dict[str, str]:
        """Runs the exec plugin, or reads the token file again, when the token has expired."""
        settings = self._configuration.auth_settings().values()
        return {setting["key"]: setting["value"].strip() for setting in settings if setting["value"]}


def missing_connection(conn_id: str) -> str:
    return (
        f"Connection {conn_id!r} is not defined here. Add it to Airflow. The command line does not read Airflow's "
        f"database: set AIRFLOW_CONN_{conn_id.upper()} or use a secrets backend."
    )


def _tls_context(configuration: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse the CA of many older clusters.
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context
