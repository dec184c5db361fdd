import base64
import io
import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tao_airflow.cli import main
from tao_airflow.engine.helper_jobs import jobs as helper_jobs
from tao_airflow.engine.planning import Plan
from tao_airflow.errors import InvalidInput
from tao_airflow.job.fields import MAX_SUPPORTING_BYTES
from tao_airflow.pod.manifests import render_manifests
from tao_airflow.pod.resuming import FRAMEWORK_HOOK_FILES
from tao_airflow.pod.templates import as_yaml, script
from tao_airflow.settings import Settings
from tao_airflow.state.attempt_parts import Avoidance
from tao_airflow.state.ids import derive_id
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.tao.spec.check import MAX_SPEC_BYTES
from tests.support.snapshots import tao_job

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TRICKY = [
    "$$",
    "$(NODE_RANK)",
    "$",
    "{{ x }}",
    "{% if %}",
    "\n",
    ": ",
    " #",
    "'",
    '"',
    "\\",
    "1e3",
    "no",
    "\x85",
    "\u2028",
    "😀",
]
text = st.lists(
    st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8", exclude_characters="\0{"), max_size=4), max_size=6
)
text = text.map("".join)


def rendered(site=None, **fields):
    return Plan(tao_job(**fields), ClusterRef(), "tao").preview(site or Settings())


def pod_of(manifests):
    return manifests.job["spec"]["template"]["spec"]


def env_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def as_the_kubelet_passes_it(value):
    return re.sub(r"\$\$|\$\(NODE_RANK\)", lambda found: "$" if found[0] == "$$" else "0", value)


@seeded
@given(st.lists(text, max_size=3), text)
def test_users_text_stays_text_through_jinja_yaml_and_the_kubelet(words, value):
    manifests = rendered(
        command=["echo", *words], env_vars={"V": value}, pod_overlay={"metadata": {"annotations": {"a": value}}}
    )
    job = list(yaml.safe_load_all(as_yaml(manifests.all)))[-1]
    [container] = job["spec"]["template"]["spec"]["containers"]

    assert job == manifests.job
    assert list(map(as_the_kubelet_passes_it, container["args"])) == ["echo", *words]
    assert as_the_kubelet_passes_it(env_of(container)["V"]) == value


@settings(seeded, max_examples=25)
@given(st.lists(text, min_size=1, max_size=3))
def test_an_argv_stays_text_in_the_shell_that_runs_it_between_other_commands(words):
    manifests = rendered(command=["printf", "%s|", *words], pre_commands=["export A=1"], post_commands=['printf "$A"'])
    [script] = map(as_the_kubelet_passes_it, pod_of(manifests)["containers"][0]["args"])
    printed = subprocess.run(["sh", "-c", script], env={"NODE_RANK": "0"}, capture_output=True, check=True).stdout
    assert printed.decode() == "|".join([*words, "1"])


@seeded
@given(st.text(max_size=500))
def test_any_name_gives_a_valid_id_with_room_for_the_last_rank(name):
    job_id = derive_id(name, "key")
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job_id)
    assert len(f"{job_id}-99999-abcde") <= 63
    assert job_id not in (derive_id(name, "other"), derive_id(name, "key", 1))


def test_a_single_pod_job_keeps_the_recipes_contract():
    manifests = rendered(gpu_count=2, secrets={"HF_TOKEN": "variable:hf"}, gpu_resource="nvidia.com/mig-1g.10gb")
    pod, name = pod_of(manifests), manifests.job["metadata"]["name"]
    [container] = pod["containers"]

    assert (manifests.job["spec"]["backoffLimit"], pod["restartPolicy"], pod["enableServiceLinks"]) == (
        0,
        "Never",
        False,
    )
    assert "ttlSecondsAfterFinished" not in manifests.job["spec"]
    assert (container["name"], container["resources"]["limits"]) == ("tao", {"nvidia.com/mig-1g.10gb": 2})
    assert container["envFrom"] == [{"secretRef": {"name": f"tao-creds-{name}"}}]
    assert {"name": "tao-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}} in pod["volumes"]
    assert not {"WORLD_SIZE", "JOB_ID", "NVIDIA_VISIBLE_DEVICES"} & env_of(container).keys()
    assert manifests.job["spec"]["template"]["metadata"]["annotations"] == {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }


def test_several_nodes_get_an_indexed_job_and_a_headless_service():
    manifests = rendered(num_nodes=4, gpu_count=8, master_port=1234)
    name, spec, service = manifests.job["metadata"]["name"], manifests.job["spec"], manifests.owned_objects[1]

    assert (spec["completionMode"], spec["completions"], spec["parallelism"]) == ("Indexed", 4, 4)
    assert service["metadata"]["name"] == pod_of(manifests)["subdomain"] == name
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    expected = {"WORLD_SIZE": "4", "NNODES": "4", "NUM_GPU_PER_NODE": "8", "NPROC_PER_NODE": "8", "MASTER_PORT": "1234"}
    assert (
        env_of(pod_of(manifests)["containers"][0]).items() >= (expected | {"MASTER_ADDR": f"{name}-0.{name}"}).items()
    )


def test_the_overlay_merges_by_name_and_cannot_hide_a_pod_from_its_watcher():
    overlay = {
        "metadata": {
            "labels": {"team": "a", "tao-airflow/store": "x"},
            "annotations": {"karpenter.sh/do-not-disrupt": None},
        },
        "spec": {
            "containers": [
                {"name": "tao", "resources": {"limits": {"rdma/ib": 1}}, "env": [{"name": "A", "value": "1"}]}
            ],
            "initContainers": [{"name": "first", "image": "x"}],
        },
    }
    template = rendered(pod_overlay=overlay).job["spec"]["template"]
    [container], [init] = template["spec"]["containers"], template["spec"]["initContainers"]

    assert template["metadata"]["labels"].items() >= {"team": "a", "tao-airflow/store": "preview"}.items()
    assert "karpenter.sh/do-not-disrupt" not in template["metadata"]["annotations"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 1}
    assert {"A", "TAO_JOB_ID"} <= env_of(container).keys()
    assert env_of(init) == {"NVIDIA_VISIBLE_DEVICES": "void"}


def test_a_blamed_node_is_ruled_out_of_every_term_of_the_users_affinity():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    job = tao_job(pod_overlay={"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}})
    run = replace(Plan(job, ClusterRef(), "tao").first_attempt("key"), avoidance=Avoidance(["bad"]))
    affinity = pod_of(render_manifests(job, run, Settings(), store="s", minimums=None))["affinity"]["nodeAffinity"]
    elsewhere = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]}
    assert affinity[required]["nodeSelectorTerms"] == [term | elsewhere for term in terms]


def test_the_runtime_class_reaches_probes_and_a_path_probe_holds_no_gpu():
    job = tao_job(num_nodes=4, gpu_count=8)
    helpers = {"path-probe": helper_jobs.without_gpus(job, ["true"]), "nccl-probe": helper_jobs.nccl_probe(job, 9, "p")}
    for role, helper in helpers.items():
        run = replace(Plan(helper, ClusterRef(), "tao").first_attempt("key"), role=role)
        manifests = render_manifests(helper, run, Settings(runtime_class="nvidia"), store="s", minimums=None)
        [container] = pod_of(manifests)["containers"]
        assert pod_of(manifests)["runtimeClassName"] == "nvidia"
        # The NCCL probe's wait for GPUs must not count.
        limited = pod_of(manifests) if role == "nccl-probe" else manifests.job["spec"]
        assert [spec for spec in (pod_of(manifests), manifests.job["spec"]) if "activeDeadlineSeconds" in spec] == [
            limited
        ]
        assert ("resources" in container) == (role == "nccl-probe") != ("NVIDIA_VISIBLE_DEVICES" in env_of(container))


_ALL_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}
_CLAIM = {"name": "gpu", "resourceClaimTemplateName": "gpu"}


@pytest.mark.parametrize(
    "fields",
    [
        {"gpu_count": 8},
        {"gpu_resource": "nvidia.com/mig-1g.10gb"},
        {"env_vars": {"NVIDIA_VISIBLE_DEVICES": "all"}},
        {"pod_overlay": {"spec": {"containers": [{"name": "tao", "env": [_ALL_GPUS]}]}}},
        {"pod_overlay": {"spec": {"containers": [{"name": "other", "image": "other", "env": [_ALL_GPUS]}]}}},
        {
            "pod_overlay": {
                "spec": {
                    "resourceClaims": [_CLAIM],
                    "containers": [{"name": "tao", "resources": {"claims": [{"name": "gpu"}]}}],
                }
            }
        },
    ],
)
def test_the_copy_for_a_shell_neither_holds_nor_sees_a_gpu(fields):
    copy = helper_jobs.copy_of_pod(tao_job(**fields), ["true"])
    run = replace(Plan(copy, ClusterRef(), "tao").first_attempt("key"), role="shell")
    pod = pod_of(render_manifests(copy, run, Settings(), store="s", minimums=None))
    [container] = pod["containers"]
    assert not {"resources", "resourceClaims"} & {*pod, *container}
    assert env_of(container)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_a_probes_rank_that_hangs_outweighs_one_that_passed():
    lines = ["NCCL_PROBE_OK gloo", "noise", "x NCCL_PROBE_HUNG in 2 s"]
    assert helper_jobs.probe_word(lines) == "NCCL_PROBE_HUNG in 2 s"


def test_the_nccl_trials_never_override_the_users_settings():
    trials = helper_jobs.nccl_trials(tao_job(env_vars={"NCCL_SOCKET_IFNAME": "ib0", "NCCL_P2P_DISABLE": "0"}))
    near, sockets = {"NCCL_MNNVL_ENABLE": "0"}, {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    assert trials == [{}, near, sockets, near | sockets]
    assert not any("NCCL_NET" in each for each in helper_jobs.nccl_trials(tao_job(env_vars={"NCCL_IB_DISABLE": "0"})))


def test_a_results_path_that_the_shell_would_split_is_not_put_into_a_script():
    with pytest.raises(InvalidInput, match="TAO_RESULTS_ROOT"):
        rendered(command="ls {results_dir}", results_root="/data/my; results")
    args = pod_of(rendered(command=["ls", "{results_dir}"], results_root="/data/my; results"))["containers"][0]["args"]
    assert args[1].startswith("/data/my; results/")


def test_render_needs_no_cluster_and_bad_input_exits_2(tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(tao_job(command="train {config_path}", spec={"lr": 2e-4}).to_dict()))
    config_map, job = yaml.safe_load_all(CliRunner().invoke(main, ["render", str(path)]).stdout)
    assert (job["kind"], yaml.safe_load(config_map["data"]["spec.yaml"])) == ("Job", {"lr": 2e-4})

    path.write_text(json.dumps(tao_job().to_dict() | {"gpu_cont": 2}))
    result = CliRunner().invoke(main, ["render", str(path), "--json"], catch_exceptions=False)
    assert result.exit_code == 2
    assert "gpu_count" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("name", "value"), [("AUTOSCALED", "maybe"), ("GANG_TIMEOUT", "-1"), ("JOB_DEFAULTS", "[]"), ("STORE", "here")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"AIRFLOW__TAO__{name}", value)
    result = CliRunner().invoke(main, ["list"], catch_exceptions=False)
    assert result.exit_code == 2
    assert f"[tao] {name.lower()}" in result.stderr


def test_the_largest_spec_and_files_fit_a_config_map_beside_all_the_scripts():
    names = {path.name for path in (Path(__file__).parents[3] / "templates/pod").glob("*.*")}
    plain = sum(len(script(name).encode()) for name in names - set(FRAMEWORK_HOOK_FILES))
    zipped = base64.b64decode(rendered().owned_objects[0]["binaryData"]["hooks.zip"])
    assert zipfile.ZipFile(io.BytesIO(zipped)).namelist() == list(FRAMEWORK_HOOK_FILES)
    assert plain + len(zipped) + MAX_SPEC_BYTES + MAX_SUPPORTING_BYTES < 1 << 20
