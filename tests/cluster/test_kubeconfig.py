"""A kubeconfig leads where it leads kubectl, and as the same user."""

import asyncio
import base64
import json
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress

import pytest

from tao_airflow.errors import Unavailable
from tao_airflow.kube.client import Client
from tao_airflow.state.sites import ClusterRef

REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


def who_am_i():
    async def ask():
        client = Client(ClusterRef(), "worker", 0)
        try:
            return await client.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", REVIEW)
        finally:
            await client.close()

    return asyncio.run(ask())["status"]["userInfo"]


@pytest.fixture
def admin(sandbox):
    return json.loads(sandbox.kubeconfig.read_text())


@pytest.fixture
def use(tmp_path, monkeypatch):
    def write(*configs):
        for number, config in enumerate(configs):
            (tmp_path / str(number)).write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / str(number)) for number in range(len(configs))))

    return write


def test_several_files_and_impersonation_give_the_user_that_kubectl_gets(sandbox, admin, use):
    extra = {"example.org/cost centre": ["a", "b"]}
    disguise = {"as": "jane", "as-uid": "7", "as-groups": ["ml", "ops"], "as-user-extra": extra}
    first = {
        "current-context": "jane",
        "contexts": [{"name": "jane", "context": {"cluster": admin["clusters"][0]["name"], "user": "jane"}}],
        "users": [{"name": "jane", "user": admin["users"][0]["user"] | disguise}],
    }
    use(first, admin)
    whoami = [sandbox.kubectl_path, "auth", "whoami", "-o", "json"]
    theirs = subprocess.run(whoami, capture_output=True, check=True).stdout
    assert who_am_i() == json.loads(theirs)["status"]["userInfo"]
    assert (who_am_i()["username"], who_am_i()["extra"]) == ("jane", extra)


@pytest.fixture
def tunnel(admin):
    """A company's proxy, which wants a password and leads only to the sandbox."""
    port = int(admin["clusters"][0]["cluster"]["server"].rpartition(":")[2])

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if base64.b64encode(b"me:hunter2") not in b"".join(iter(self.rfile.readline, b"\r\n")):
                return self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=relay, args=(server, self.request), daemon=True).start()
                return relay(self.request, server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_proxy_from_the_environment_is_used_and_an_error_names_it_without_its_password(
    admin, use, tunnel, monkeypatch
):
    admin["clusters"][0]["cluster"] |= {"server": "https://cluster.invalid", "tls-server-name": "kubernetes"}
    use(admin)
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8")
    monkeypatch.setenv("HTTPS_PROXY", f"me:hunter2@{tunnel}")
    assert who_am_i()["username"]

    monkeypatch.setenv("HTTPS_PROXY", f"me:hunter3@{tunnel}")
    with pytest.raises(Unavailable, match=f"through the proxy http://{tunnel}: 407") as raised:
        who_am_i()
    assert "hunter3" not in str(raised.value)


def test_the_namespace_of_a_context_moves_no_job_and_preflight_says_so(tao, admin, use):
    admin["contexts"][0]["context"]["namespace"] = "team-a"
    use(admin)
    assert "team-a" not in tao.cli("preflight").output
    tao.configure(namespace="")
    assert "Jobs go to namespace default, not to team-a" in tao.cli("preflight").output
