from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException, ParamValidationError

from tao_airflow.errors import InvalidInput
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.jobs import load_job
from tao_airflow.operators.form import TaoJobForm
from tao_airflow.testing import run_dag

JOB = {
    "image": "registry.example/a:1",
    "command": "dino train -e {config_path}",
    "spec": {"train": {"num_epochs": 1}, "data": [{"images": "???", "labels": "/data/labels"}]},
    "env_vars": {"NOTE": "{{ params.note }}"},
    "results_root": "s3://bucket/runs",
}


def form_dag(jobs=None):
    form = TaoJobForm(
        jobs=jobs or {"DINO": TaoJob(**JOB), "Other": {**JOB, "command": "run {{ undefined.name }}"}},
        images=["registry.example/a:2"],
        spec={"train.num_epochs": "Passes over the data."},
        data_paths={"data[0].images": "The images."},
        data_roots=["/data/sets"],
        max_nodes=2,
    )
    with DAG("manual", params={**form.params, "note": "nightly"}) as dag:
        form.choose()
    return dag


def trigger(dag, conf):
    params = dag.params
    params.update(conf)
    context = {"params": params.validate(), "dag_run": SimpleNamespace(conf=conf)}
    return dag.get_task("choose_job").execute(context)


def test_what_is_typed_ends_up_in_the_job(tmp_path):
    typed = {"gpu_count": " 2", "num_nodes": 2, "train.num_epochs": "12", "data[0].images": "/data/sets/coco"}
    chosen = trigger(form_dag(), typed)
    job = load_job(chosen["job"], base=tmp_path, overrides=chosen["overrides"])
    assert (job.gpu_count, job.num_nodes, job.env_vars) == (2, 2, {"NOTE": "nightly"})
    assert job.spec == {"train": {"num_epochs": 12}, "data": [{"images": "/data/sets/coco", "labels": "/data/labels"}]}


@pytest.mark.parametrize(
    "conf",
    [
        *({"gpu_count": each} for each in (9, 0, -1, 1.5, True, "9", "-1", "two", "1 2")),
        {"job": "Third"},
        {"image": "registry.example/b:1"},
    ],
)
def test_airflow_refuses_what_the_form_does_not_offer(conf):
    with pytest.raises(ParamValidationError):
        trigger(form_dag(), conf)


@pytest.mark.parametrize(
    ("conf", "said"),
    [
        ({"command": "other"}, "command is not a known key"),
        ({"train.num_epochs": {"a": 1}}, "holds braces"),
        ({"note": "hf_" + "a" * 30}, "literal credential is in env_vars.NOTE"),
    ],
)
def test_the_task_fails_for_good_on_what_airflow_lets_through(conf, said):
    with pytest.raises(AirflowFailException, match=said):
        trigger(form_dag(), conf)


def test_a_bad_job_is_refused_when_the_dag_is_parsed():
    with pytest.raises(InvalidInput, match="No such file"):
        form_dag({"DINO": "jobs/absent.yaml"})


def test_the_choice_waits_for_the_tasks_that_a_job_refers_to():
    with DAG("manual"):
        built = task(lambda: "registry.example/a:3", task_id="build")()
        chosen = TaoJobForm(jobs={"DINO": {**JOB, "image": built}}).choose()
    assert chosen.job.operator.upstream_task_ids == {"build"}
    assert (chosen.job.key, chosen.overrides.key) == ("job", "overrides")


def tao_form(image="registry.example/a:1", **spec):
    dino = JOB | {"image": image, "gpu_count": 2, "spec": {"train": {"num_epochs": 6}, **spec}}
    keys = ("train.num_epochs", "train.optim.lr", "dataset.batch_size", "dataset.workers")
    form = TaoJobForm(
        jobs={"DINO": dino, "Short": dino | {"command": dino["command"] + " train.num_epochs=2"}},
        spec=dict.fromkeys(keys, "Help."),
    )
    with DAG("manual", params={**form.params, "note": "nightly"}) as dag:
        form.choose()
    return dag


def test_the_form_shows_each_fields_type_and_the_jobs_own_values():
    told = {
        key: tao_form().params.get_param(key).description for key in ("train.num_epochs", "train.optim.lr", "gpu_count")
    }
    keep = "Leave it empty to keep the job's own value:"
    assert told == {
        "train.num_epochs": f"Help. A whole number. {keep} 6 for DINO; 2 for Short.",
        "train.optim.lr": f"Help. A number. {keep} 0.0002 (TAO's default).",
        "gpu_count": f"1 to 8. {keep} 2.",
    }


def test_the_form_names_every_field_whose_value_tao_cannot_use():
    typed = {"train.num_epochs": -3, "train.optim.lr": "fast", "dataset.batch_size": "8.5", "dataset.workers": "0"}
    with pytest.raises(AirflowFailException) as caught:
        trigger(tao_form(), typed)
    assert str(caught.value).splitlines()[1:] == [
        "  - train.num_epochs must be 1 or more.",
        "  - train.optim.lr must be a number, but is text.",
        "  - dataset.batch_size must be a whole number, but is a number with a decimal point.",
    ]


def test_an_unknown_key_and_a_value_of_the_wrong_type_are_named_together():
    with pytest.raises(AirflowFailException, match=r"(?s)other is not a known key.*train\.optim\.lr must be a number"):
        trigger(tao_form(), {"other": 1, "train.optim.lr": "fast"})


@pytest.mark.parametrize("command", ["dino train -e {config_path}", "python own.py {config_path}"])
@pytest.mark.parametrize(
    ("own", "good", "bad", "kind"),
    [
        (0, "0.5", "slow", "a number"),
        (0.5, "2", "true", "a number"),
        (False, "true", "1", "true or false"),
        ([1], "[2, 3]", "2", "a list"),
    ],
)
def test_a_field_that_tao_does_not_know_takes_the_type_of_the_jobs_values(command, own, good, bad, kind):
    job = JOB | {"command": command, "spec": {"train": {"num_epochs": 1}}}
    form = TaoJobForm(jobs={"Has": job | {"spec": {"extra": own}}, "Lacks": job}, spec={"extra": "Help."})
    with DAG("manual", params={**form.params, "note": "nightly"}) as dag:
        form.choose()
    for name in ("Has", "Lacks"):
        assert "extra" in trigger(dag, {"job": name, "extra": good})["overrides"]["spec_values"]
        with pytest.raises(AirflowFailException, match=f"extra must be {kind}"):
            trigger(dag, {"job": name, "extra": bad})


@pytest.mark.parametrize("make", [tao_form, form_dag], ids=["whole job", "job that needs a field"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_refused_run_has_a_record_unless_it_is_dry(make, dry_run):
    run = run_dag(make(), conf={"other": 1, "dry_run": dry_run})
    assert "other is not a known key" in str(run.errors["choose_job"])
    assert bool(run.xcom("choose_job", "job_id")) != dry_run


def test_a_mistake_that_no_field_can_mend_is_refused_when_the_dag_is_parsed():
    tao_form("tao:7.3.0-pyt", dataset={"batch_size": "???"})
    with pytest.raises(InvalidInput, match="Did you mean model"):
        tao_form("tao:7.3.0-pyt", modle={})
