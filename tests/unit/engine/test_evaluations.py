"""Which scores can be compared, and what the holder's evaluation looks like."""

import pytest
from msgspec.structs import replace

from tao_airflow.engine.planning import Plan
from tao_airflow.engine.promotion.evaluations import Model, basis_of, changes_for
from tao_airflow.errors import Refused
from tao_airflow.job.model import parse_job
from tao_airflow.state.data import DataSet
from tao_airflow.state.sites import ClusterRef

PLACE = {"image": "tao:1", "volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data/r"}


def model(folder, name="a.pth", job=None, **overrides):
    return Model({"checkpoint": f"{folder}/{name}", "source": f"{folder}/{name}", "results": folder}, overrides, job)


def evaluation(of, backbone="small", lr=0.1, **fields):
    path = of.paths["checkpoint"]
    if "://" in path:
        fields["inputs"] = {(path := f"/fetched/{path.rpartition('/')[2]}"): of.paths["checkpoint"]}
    spec = {"evaluate": {"checkpoint": path}, "model": {"backbone": backbone}, "train": {"optim": {"lr": lr}}}
    return parse_job(PLACE | {"command": "dino evaluate -e {config_path}", "spec": spec} | fields)


def basis(of, key, data="monday", digest=None, **fields):
    attempt = Plan(evaluation(of, **fields), ClusterRef(), "tao").first_attempt(key)
    sets = [DataSet("/data/test", data), *(DataSet(address, key) for address in attempt.job["inputs"].values())]
    attempt.preparation = replace(attempt.preparation, data=sets, image_digest=digest)
    return basis_of(attempt, of, "acc", is_training=False)


@pytest.mark.parametrize("root", ["/data/r", "s3://bucket/r"])
def test_only_the_model_may_differ_between_scores_that_are_compared(root):
    old, new = (model(f"{root}/{name}", f"{name}.pth", spec_values={"train.optim.lr": 1}) for name in ("old", "new"))
    assert basis(old, "a") == basis(new, "b", backbone="large", lr=0.5, cpu=4)
    for change in ({"data": "tuesday"}, {"image": "tao:2"}, {"digest": "sha256:2"}, {"env_vars": {"CROP": "1"}}):
        assert basis(old, "a") != basis(new, "b", **change)
    assert basis(old, "a", None) == basis(old, "a", None) != basis(old, "b", None)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("command", "data", "is_known"),
    [
        ("test /data/r/a/a.pth", [], False),
        ("test /data/r/a/a.pth /data/test", ["/data/vocabulary"], False),
        ("test /data/r/a/a.pth /data/r/prepared/test", ["/data/vocabulary"], False),
        ("test /data/r/a/a.pth /data/vocabulary", ["/data/vocabulary"], True),
    ],
)
def test_one_fingerprint_does_not_stand_for_the_rest_of_a_volume(command, data, is_known, is_training):
    job = parse_job(PLACE | {"command": command, "data": data, "inputs": {"/data/vocabulary": "s3://lake/words/"}})
    bases = set()
    for key in ("monday", "tuesday"):
        attempt = Plan(job, ClusterRef(), "tao").first_attempt(key)
        attempt.preparation = replace(attempt.preparation, data=[DataSet("s3://lake/words/", "same")])
        bases.add(basis_of(attempt, model("/data/r/a"), "acc", is_training=is_training))
    assert (len(bases) == 1) == is_known


def test_the_holder_is_evaluated_with_its_own_files_and_settings():
    old = model("/data/r/old", "b.pth")
    old = Model(old.paths, {}, evaluation(old, backbone="tiny", lr=0.7))
    new = model("/data/r/new", spec_values={"train.optim.lr": 0.1})
    variables = {"LABELS": "--labels=/data/r/new/labels.txt", "OTHER": "/data/r/new-2/a.pth /x/data/r/new"}
    assert changes_for(evaluation(new, env_vars=variables), new, old) == {
        "spec": old.job.spec,
        "env_vars": variables | {"LABELS": "--labels=/data/r/old/labels.txt"},
    }
    split = parse_job(PLACE | {"command": "test /data/r/new /data/r/new/test/x", "data": ["/data/r/new/test"]})
    assert changes_for(split, new, old) == {"command": "test /data/r/old /data/r/new/test/x"}
    new, old = model("s3://bucket/new"), model("s3://bucket/old", "b.pth")
    assert changes_for(evaluation(new), new, old) == {"inputs": {"/fetched/a.pth": "s3://bucket/old/b.pth"}}


@pytest.mark.parametrize(
    ("command", "old", "message"),
    [
        ("test /data/latest.pth", model("/data/r/old"), "does not name /data/r/new/a.pth"),
        ("test /data/r/new/a.pth", model("/data/r/new"), "both models were written to"),
        ("test /data/r/new/a.pth", model("/data/r/new", "b.pth"), "both models were written to"),
        ("test /data/r/new/a.pth", model("/data/r/old", "it's.pth"), "cannot be put in a command"),
        ("test /data/r/new/a.pth", model("s3://bucket/old"), "does not reach s3://bucket/old/a.pth"),
        ("test /data/r/new/a.pth", Model({}, {}), "the holder's checkpoint is not known"),
    ],
)
def test_an_evaluation_that_would_not_measure_the_holder_is_refused(command, old, message):
    with pytest.raises(Refused, match=message):
        changes_for(parse_job(PLACE | {"command": command}), model("/data/r/new"), old)
