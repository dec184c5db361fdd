"""What is said of a TAO job before it starts. `tests/real_tao` compares the same check with TAO's own."""

import json
from pathlib import Path

import pytest
from airflow.sdk import DAG
from click.testing import CliRunner

from tao_airflow import TaoJobOperator
from tao_airflow.cli import main
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.training.tao.networks.catalog import find_network, network_names
from tao_airflow.training.tao.networks.versions import VERSIONS, release_of
from tao_airflow.training.tao.spec.check import spec_warnings

TYPO = {"train": {"optim": {"lrr": 0.1}}}


def fields(spec=None, arguments="", network="dino", action="train", **others):
    command = f"{network} {action} -e {{config_path}} {arguments}"
    job = {"image": "nvcr.io/nvidia/tao/tao-toolkit:7.3.0-pyt", "command": command, "results_root": "s3://b/r"}
    return job | {"spec": spec or {}} | others


def load(*arguments, **others):
    return load_job(fields(*arguments, **others), base=Path())


def refusal(*arguments, **others):
    with pytest.raises(InvalidInput) as caught:
        load(*arguments, **others)
    return str(caught.value)


def test_all_mistakes_are_listed_at_once_and_no_value_is_quoted():
    said = refusal({"train": {"num_epochs": "three", "optim": {"lrr": 0.1}}, "modle": {}}, "train.lr=0.1 train.seed=x")
    assert said.splitlines() == [
        "The spec has 5 faults:",
        "  - spec.train.num_epochs must be a whole number, but is text.",
        "  - spec.train.optim.lrr is not a known key. Did you mean train.optim.lr?",
        "  - spec.modle is not a known key. Did you mean model?",
        "  - the argument train.lr is not a known key. Did you mean train.optim.lr?",
        "  - the argument train.seed must be a whole number, but is text.",
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("train.num_epochs 3", "train.num_epochs is not of the form key=value"),
        ("'train.gpu_ids=[0, 1]'", "Write a list as [1,2] without blanks"),
        ("dataset.train_data_sources[0].image_dir=/a", "write it like sources.0.image_dir"),
        ("dataset.train_data_sources.0.image_dir=/a", "dataset.train_data_sources is not set in the spec"),
        ("--gpus 2", "the option --gpus is none of TAO's"),
        ("train.sed=$SEED", "Did you mean train.seed?"),
        ("\\\n  train.sed=1 2>&1 | tee log", "Did you mean train.seed?"),
        ("train.num_epochs=2 train.checkpoint_interval=3", "checkpoint_interval is 3, above the 2"),
        ("train.validation_interval=11", "validation_interval is 11, above the 10"),
    ],
)
def test_a_bad_argument_is_refused(arguments, said):
    assert said in refusal(arguments=arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        'train.num_epochs=$N train.seed="${SEED:-1}" $MORE',
        "train.seed=$(cat /data/seed file) train.num_epochs=`echo 3 + 1`",
        "train.num_epochs=3 > log 2>&1; python after.py lr=3",
        "train.num_epochs=3 # lr=3\nother.py lr=3",
        "results_dir={results_dir}/x 'train.gpu_ids=[0,1]' +own.key=1 hydra.verbose=true hydra/job_logging=none",
        "\"model_name='two words'\" --cfg job",
        "train.checkpoint_interval_unit=step train.checkpoint_interval=500",
    ],
)
def test_what_tao_would_get_from_the_shell_is_not_mistaken(arguments):
    assert spec_warnings(load(arguments=arguments)) == []


def test_arguments_within_another_shells_quotes_are_left_alone():
    assert load(command='bash -c "dino train -e {config_path} model_name=\\"a\\"" name lr=1').action == "train"


def test_the_arguments_are_checked_also_where_only_the_pod_has_the_spec():
    own = {"spec": None, "command": "dino train -e /data/a.yaml dataset.train_data_sources.0.image_dir=/a "}
    load_job(fields() | own, base=Path())
    with pytest.raises(InvalidInput, match=r"Did you mean train\.optim\.lr"):
        load_job(fields() | own | {"command": own["command"] + "train.lr=1"}, base=Path())


@pytest.mark.parametrize(
    ("others", "said"),
    [
        ({"action": "prune"}, "dino has no action prune. It has convert, distill, evaluate"),
        ({"action": "gen_trt_engine"}, "is in TAO's -deploy image"),
        ({"network": "video_clip", "tao_version": "6.26"}, "video_clip is not in TAO 6.26.3"),
        ({"network": "ocrnet", "num_nodes": 2}, "Set num_nodes to 1"),
        ({"config_format": "json"}, "TAO reads only YAML"),
        ({"checkpoint": 10}, "TAO counts from 0, so the last is 9"),
        ({"checkpoint": 2, "arguments": "train.checkpoint_interval=2"}, "saves only epochs such as 1, 3, 5"),
        ({"checkpoint": "best", "arguments": "train.checkpoint_interval=3 train.validation_interval=4"}, "no epoch is"),
        ({"checkpoint": "best", "command": "python train.py"}, "Give a pattern"),
        ({"checkpoint": "bset"}, "must be latest, best, an epoch"),
        ({"checkpoint": "../a.pth"}, "must be latest, best, an epoch"),
        ({"tao_version": 7.3}, "must be a version in quotes"),
    ],
)
def test_what_the_network_cannot_do_is_refused(others, said):
    assert said in refusal(**others)


def test_the_networks_that_cannot_use_several_nodes():
    release = release_of("", "7.3.0", "train")
    trainings = {name: find_network(name).actions(release).get("train") for name in network_names()}
    assert {name for name, action in trainings.items() if action and not action.multi_node} == {
        *("action_recognition", "centerpose", "ml_recog", "ocdnet", "ocrnet", "optical_inspection"),
        *("pose_classification", "re_identification"),
    }


def test_each_version_has_its_own_keys():
    best = {"train": {"checkpointer": {"enable_topk": True}}}
    load(best)
    assert "spec.train.checkpointer is not a known key" in refusal(best, image="mirror/tao:6.26.3-pyt")


@pytest.mark.parametrize(
    "others",
    [
        {"image": "mine:latest"},
        {"image": "mine:7.3.0-pyt-patched"},
        {"image": "mine:9.0.0-pyt"},
        {"image": "tao:7.3.0-pyt@sha256:" + "0" * 64},
        {"tao_version": "custom"},
    ],
)
def test_an_unknown_version_only_warns_unless_it_is_given(others):
    [warning] = spec_warnings(load(TYPO, **others))
    assert "Did you mean train.optim.lr?" in warning
    assert "Did you mean train.optim.lr?" in refusal(TYPO, **others | {"tao_version": "7.1"})


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"num_epochs": 25, "checkpoint_interval": 10}, ["does not save the last 5 of the 25 epochs"]),
        ({"num_epochs": 3, "validation_interval": 2}, ["the last checkpoint is not validated"]),
        ({"num_epochs": "20", "checkpoint_interval": 10, "validation_interval": 5}, []),
    ],
)
def test_intervals_that_lose_work_are_warned_of(train, said):
    warnings = spec_warnings(load({"train": train}))
    assert len(warnings) == len(said)
    assert all(part in warning for part, warning in zip(said, warnings, strict=True))


def test_a_literal_job_shows_its_mistakes_when_the_dag_is_parsed():
    with DAG("parsed"), pytest.raises(InvalidInput, match=r"Task train: .*Did you mean train\.optim\.lr"):
        TaoJobOperator(task_id="train", job=fields(TYPO, gpu_count="{{ params.gpus }}"))


@pytest.mark.parametrize(
    "job",
    [
        fields({"train": {"num_epochs": "{{ params.n }}", "checkpoint_interval": 50}, "model": "{{ params.model }}"}),
        fields({"train": {"checkpoint_interval": 50}}),
        fields(TYPO, image="{{ var.value.image }}"),
        fields(TYPO, tao_version="{{ var.value.version }}"),
        fields(network="ocrnet", num_nodes="{{ params.n }}", checkpoint="{{ params.which }}"),
    ],
)
def test_what_airflow_or_the_site_may_yet_settle_is_not_judged(job):
    assert load_draft(job, base=Path())


def networks(*arguments, code=0):
    result = CliRunner().invoke(main, ["networks", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_the_command_lists_the_networks():
    listed = {each["name"]: each for each in json.loads(networks("--json").stdout)}
    assert len(listed) == 32
    assert listed["mal"]["actions"] == ["train", "evaluate", "inference"]
    assert (listed["dino"]["metric"], listed["dino"]["direction"]) == ("val_mAP50", "maximize")
    assert (listed["stylegan_xl"]["direction"], listed["ocrnet"]["multi_node"]) == ("minimize", False)
    assert "prune, retrain" in next(line for line in networks().stdout.splitlines() if line.startswith("ocdnet"))
    assert "Did you mean segformer?" in networks("segfromer", code=2).stderr
    assert "Use one of: 7.3.0" in networks("--tao-version", "5.5", code=2).stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_the_command_shows_each_networks_keys(version):
    for each in json.loads(networks("--json", "--tao-version", version).stdout):
        keys = json.loads(networks(each["name"], "--json", "--tao-version", version).stdout)["keys"]
        assert {key["key"]: key["type"] for key in keys}["train.num_epochs"] == "int"
    assert ["train.optim.lr", "float", "=", "0.0002"] in map(str.split, networks("dino").stdout.splitlines())
