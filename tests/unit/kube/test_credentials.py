import asyncio
import json
import threading

import psutil
import pytest

from tao_airflow.errors import InvalidInput, Unavailable
from tao_airflow.kube import client, exec_plugin
from tao_airflow.kube.credentials import Credentials
from tao_airflow.kube.proxy import proxy_for
from tao_airflow.state.sites import ClusterRef
from tests.support.waiting import eventually

PROXY = "http://proxy.invalid:3128"


def kubeconfig(name="a", cluster=None, user=None, **context):
    parts = {
        "cluster": {"server": f"https://{name}.invalid", **(cluster or {})},
        "user": {"token": name} if user is None else user,
        "context": {"cluster": name, "user": name, **context},
    }
    return {f"{kind}s": [{"name": name, kind: part}] for kind, part in parts.items()} | {"current-context": name}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def from_files(*configs):
        files = [tmp_path / f"{number}/config" for number in range(len(configs))]
        for file, config in zip(files, configs, strict=True):
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(config) if config else "")
        monkeypatch.setenv("KUBECONFIG", ":".join(map(str, [tmp_path / "none", *files])))
        return Credentials(ClusterRef(), "worker")

    return from_files


def plugin(script, **fields):
    command = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    return kubeconfig(user={"exec": command | fields})


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_direct"),
    [
        ("10.96.0.1", "", False),
        ("10.96.0.1", "a, 10.0.0.0/8", True),
        ("10.96.0.1", "10.96.0.10,0.1", False),
        ("10.96.0.1", "10.96.0.1:443", True),
        ("10.96.0.1:6443", "10.96.0.1:443", False),
        ("10.96.0.1", "*", True),
        ("[fd00::1]:6443", "fd00::/8", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("[fd00::1]", "10.0.0.0/8", False),
        ("api.corp.example", "CORP.example", True),
        ("api.corp.example", ".corp.example", True),
        ("api.corp.example", "*.corp.example", True),
        ("corp.example", ".corp.example", False),
        ("megacorp.example", "corp.example,", False),
        ("127.0.0.1:6443", "", True),
        ("localhost:6443", "", True),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(server, no_proxy, is_direct):
    found = proxy_for(f"https://{server}", None, {"https_proxy": "proxy.invalid:3128", "NO_PROXY": no_proxy})
    assert found == (None if is_direct else PROXY)


def test_a_kubeconfigs_own_proxy_is_always_used(load, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    assert load(kubeconfig(cluster={"proxy-url": PROXY})).proxy == PROXY


@pytest.mark.parametrize("start", ["socks5://me:hunter2", "http://me:hunter/2", "me:hunter#2"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(start):
    with pytest.raises(InvalidInput, match=r"://bastion\.invalid for") as raised:
        proxy_for("https://a.invalid", f"{start}@bastion.invalid", {})
    assert "hunter" not in str(raised.value)


def test_of_several_files_the_first_prevails_and_paths_start_at_their_own_file(load, tmp_path):
    (tmp_path / "3").mkdir()
    (tmp_path / "3/token").write_text("beside-its-file\n")
    first = kubeconfig("a", user={}, namespace="team") | {"users": None}
    last = kubeconfig("a", {"server": "https://other.invalid"}, {"tokenFile": "token"})
    found = load(None, first, kubeconfig("b"), last)
    assert (found.server, found.context_namespace, found.namespace) == ("https://a.invalid", "team", None)
    assert [value for _, value in found.headers()] == ["Bearer beside-its-file"]


def test_a_context_that_is_not_there_is_named(load):
    with pytest.raises(Unavailable, match="has no context named 'gone'"):
        load(kubeconfig() | {"current-context": "gone"})


@pytest.mark.parametrize(("expiry", "runs"), [("2001-01-01T00:00:00Z", 3), ("2101-01-01T00:00:00+02:00", 1)])
def test_a_plugin_runs_beside_its_file_and_again_when_its_token_has_expired(load, tmp_path, expiry, runs):
    status = json.dumps({"status": {"token": "%s", "clientKeyData": None, "expirationTimestamp": expiry}})
    script = f"echo \"$KUBERNETES_EXEC_INFO\" >>runs; printf '{status}' $NAME-$(wc -l <runs)"
    found = load(plugin(script, env=[{"name": "NAME", "value": "run"}], provideClusterInfo=True))
    assert [found.headers(), found.headers()][-1] == [("Authorization", f"Bearer run-{runs}")]
    spec = json.loads((tmp_path / "0/runs").read_text().splitlines()[0])["spec"]
    assert (spec["interactive"], spec["cluster"]["server"]) == (False, "https://a.invalid")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (plugin("", command="no-such-plugin"), "'no-such-plugin' on the worker .* cannot be started: No such file"),
        (plugin("", command="no-such-plugin", installHint="Install gcloud."), "Install gcloud.$"),
        (plugin("echo Unable to locate credentials >&2; exit 253"), 'exited 253. It said: "Unable to locate cred'),
        (plugin("read name || { echo no input >&2; exit 1; }"), "no input"),
        (plugin("echo $((6 * 7))-secret"), "printed no ExecCredential"),
        (plugin("""echo '{"status": {}}'"""), "printed no ExecCredential"),
    ],
)
def test_a_plugin_that_gives_no_credential_says_why(load, config, said):
    with pytest.raises(Unavailable, match=said) as raised:
        load(config)
    assert "42-secret" not in str(raised.value)


def test_a_plugin_that_waits_for_a_person_is_quoted_and_ended(load, tmp_path, monkeypatch):
    monkeypatch.setattr(exec_plugin, "TIMEOUT_SECONDS", 2)
    with pytest.raises(Unavailable, match=r'no answer in 2 s. It said: "To sign in, open a page" .*kubelogin'):
        load(plugin("sleep 600 & echo $! >child; echo To sign in, open a page >&2; wait"))
    child = int((tmp_path / "0/child").read_text())

    def is_gone():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_gone, what="the plugin's child to end")


def test_credentials_that_never_load_give_an_error_and_hold_up_no_exit(monkeypatch):
    monkeypatch.setattr(client, "_LOAD_TIMEOUT_SECONDS", 0.05)
    answered = threading.Event()

    async def call():
        hung = client.Client(ClusterRef(), "test", 0, load_credentials=lambda *_, **__: answered.wait(), session=1)
        await hung.call("GET", "/version")

    with pytest.raises(Unavailable, match="did not load within"):
        asyncio.run(call())
    answered.set()
