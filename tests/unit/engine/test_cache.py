"""`cache: true` on the fake cluster, whose helpers answer as a test tells them to."""

import asyncio

import pytest

from tao_airflow.engine.cache.likeness import changes, doubts
from tao_airflow.engine.inspection.log_reading import read_logs
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.promotion.candidates import Goal, candidate_of
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.job.model import parse_job
from tao_airflow.reporting.status import job_status
from tao_airflow.state.data import DataSet
from tao_airflow.state.preparation import Preparation
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.housekeeping.results import delete_results
from tao_airflow.supervisor.janitor import Janitor
from tests.support.fake.process import Faults
from tests.support.fake.world import simulate, simulated

A, B = (f"sha256:{letter * 64}" for letter in "ab")
ONLY_RESULTS = {"volumes": [{"claim": "data", "mount_path": "/results"}], "results_root": "/results"}
SAVED = 'checkpoint=model.pt\nsaved=1\nstatus=m1 {"step": 3, "accuracy": 0.5}\n'


pytestmark = pytest.mark.usefixtures("no_registries")


def answering(world, checker="echo tao: Whole", probe="echo", report=SAVED):
    answers = {"tao-data": f"echo tao: Data: 0 {'f' * 32} 1 1 1 -"}
    answers |= {"tao-results-checker": checker, "tao-image-probe": probe, "tao-results-remover": "echo"}
    world.controllers.command_of = lambda pod: next(
        (answer for name, answer in answers.items() if pod["metadata"]["name"].startswith(name)),
        pod["spec"]["containers"][0]["args"][0],
    )
    world.controllers.report_of = lambda _: report


async def run(world, key, command="echo trained", **fields):
    job = ONLY_RESULTS | {"cache": True, "checkpoint": "*.pt"} | fields
    last = await world.watch(await world.submit(command, key=key, **job))
    return job_status(world.admin.store.blocking, last.id, world.now())


async def gc(world, older_than):
    actions = await world.run(lambda ctx: Janitor(ctx, GcOptions(older_than=older_than, results=True)).collect())
    return {each.subject: each.action for each in actions}


@simulated
async def test_an_unchanged_job_hands_on_the_earlier_results_while_all_gpus_are_taken(world):
    answering(world)
    first = await run(world, "first")
    assert (first["cache_miss"], first["image_digest"]) == ("No such job has completed before.", A)
    others = [await world.submit("sleep 900", key=key, gpu_count=8) for key in "ab"]
    began = world.now()
    for key in ("second", "third"):
        cached = await run(world, key, name=key, memory="9Gi")
        same = ("results_dir", "checkpoint", "metrics", "image_digest")
        assert [cached[name] for name in same] == [first[name] for name in same]
        assert (cached["state"], cached["reason"], cached["cached_from"]) == ("COMPLETE", "Cached", first["id"])
        assert (cached["gpu_hours"], cached["goodput"], first["id"] in cached["message"]) == (0, None, True)
    assert (cached["metrics"], cached["checkpoint"]) == ({"accuracy": 0.5}, f"/results/{first['id']}/model.pt")
    assert world.now() - began < 100
    assert cached["id"] not in world.jobs_created()

    ctx, text = world.admin, bytearray()
    await read_logs(ctx, await ctx.store.attempt(cached["id"]), text.extend, world.log, rank=0, tail=None, follow=False)
    assert text == b"trained\n"
    goal = Goal("mlflow", "model", "champion", "accuracy", maximizes=True)
    assert (await candidate_of(ctx, cached["id"], goal)).training.id == first["id"]
    assert (await plan_rerun(ctx, cached["id"], {}, resume=True)).resumes == first["id"]
    assert not (await plan_rerun(ctx, cached["id"], {}, resume=False)).job.cache
    await asyncio.gather(*map(world.cancel, others))


@pytest.mark.extended
def test_a_kill_after_any_write_changes_nothing():
    async def scenario(world):
        answering(world)
        with world.without_faults():
            first = await run(world, "first", image=f"trainer@{A}")
        cached = await run(world, "second", image=f"trainer@{A}")
        assert (cached["cached_from"], cached["metrics"]) == (first["id"], first["metrics"])
        assert (cached["results_dir"], cached["state"]) == (first["results_dir"], "COMPLETE")

    calls = simulate(scenario).faults.calls
    for at in [at for at, call in enumerate(calls) if call.startswith(("update", "create", "POST"))]:
        simulate(scenario, Faults("kill", at))


@simulated
async def test_a_job_says_what_has_changed_and_finds_an_older_state_again(world):
    answering(world)
    first = await run(world, "first", env_vars={"LR": "1"})
    second = await run(world, "second", env_vars={"LR": "2"}, gpu_count=2)
    assert second["cache_miss"].startswith(f"Since job {first['id']},")
    assert second["cache_miss"].endswith(": gpu_count, env_vars.LR.")
    assert not [name for name in world.jobs_created() if name.startswith("tao-")]
    assert (await run(world, "third", env_vars={"LR": "1"}))["cached_from"] == first["id"]
    world.controllers.digest_of = lambda _: B
    moved = await run(world, "moved", env_vars={"LR": "1"})
    assert (moved["cache_miss"].rpartition(": ")[2], moved["image_digest"]) == ("the image.", B)


@simulated
async def test_requirements_count_by_the_versions_that_pip_chooses(world):
    found = []
    for key, pins in enumerate(("pins=1", "pins=1", "pins=2", "", "")):
        answering(world, report=pins)
        found.append(await run(world, str(key), requirements=["peft"], image=f"trainer@{A}"))
    assert [each["cached_from"] for each in found] == [None, found[0]["id"], None, None, None]
    assert all(each["cache_miss"].endswith("the versions of the requirements.") for each in found[2:])


@pytest.mark.parametrize(
    ("answers", "digest", "why"),
    [
        ({"checker": "echo tao: Lost: model.pt is gone or was changed"}, A, "not whole: model.pt is gone"),
        ({"checker": "exit 1"}, A, "could not be checked"),
        ({"checker": "echo"}, A, "was lost"),
        ({"probe": "exit 1"}, A, "not known which image"),
        ({}, "", "did not report the image's digest"),
    ],
    ids=["lost file", "failed check", "no answer", "failed probe", "no digest"],
)
def test_in_doubt_it_runs(answers, digest, why):
    async def scenario(world):
        answering(world, **answers)
        await run(world, "first")
        world.controllers.digest_of = lambda _: digest
        second = await run(world, "second")
        assert (second["reason"], second["gpu_hours"] > 0, why in second["cache_miss"]) == ("Completed", True, True)

    simulate(scenario)


@simulated
async def test_neither_a_failed_job_nor_one_with_two_images_is_reused(world):
    answering(world)
    await run(world, "failed", "exit 1")
    assert (await run(world, "again", "exit 1"))["reason"] == "ExitCode"
    world.controllers.digest_of = lambda pod: B if "-1-" in pod["metadata"]["name"] else A
    ranks = {"num_nodes": 2, "nccl_probe": False}
    assert (await run(world, "mixed", **ranks))["image_digest"] is None
    assert (await run(world, "next", **ranks))["cache_miss"].endswith("the image.")


@pytest.mark.parametrize(
    "reader",
    [
        {"env_vars": {"MODEL": "/results/nightly/model.pt"}},
        {"results_root": None, "results_dir": "/results/nightly", "data": ["/results/test"]},
    ],
)
def test_a_fixed_folder_counts_by_the_last_job_that_wrote_there(reader):
    async def scenario(world):
        async def night(key, trains):
            answering(world)
            if trains:
                await run(world, key, cache=False, resume=True, results_root=None, results_dir="/results/nightly")
            answering(world, report="")
            return (await run(world, f"{key}/evaluate", "echo evaluated", name="evaluate", checkpoint=None, **reader))[
                "reason"
            ]

        assert [await night(str(day), day != 1) for day in range(3)] == ["Completed", "Cached", "Completed"]

    simulate(scenario)


@simulated
async def test_shared_results_stay_until_the_last_job_that_hands_them_on_goes(world):
    answering(world)
    first, old = [(await run(world, key))["id"] for key in ("first", "old")]
    await asyncio.sleep(1000)
    new = (await run(world, "new"))["id"]
    assert await gc(world, 500) == {old: "delete", first: "keep"}
    for one in (first, new):
        [folder] = await world.run(lambda ctx, one=one: delete_results(ctx, [one], world.log))
        assert ({first, new} - {one}).pop() in str(folder.refusal)
    assert await gc(world, 0) == dict.fromkeys((first, new, f"/results/{first}"), "delete")
    assert not [name for name, data in world.files.items() if first.encode() in data and not name.startswith("usage/")]
    assert (await run(world, "after"))["cached_from"] is None


@simulated
async def test_results_that_a_job_is_checking_are_not_deleted_and_deleted_ones_are_not_handed_on(world):
    answering(world, checker="sleep 60; echo tao: Whole")
    first = (await run(world, "first"))["id"]
    second = asyncio.ensure_future(run(world, "second"))
    await asyncio.sleep(30)
    assert await gc(world, 0) == {first: "keep"}
    both = [first, (await second)["id"]]
    [folder] = await world.run(lambda ctx: delete_results(ctx, both, world.log))
    assert not folder.error
    assert job_status(world.admin.store.blocking, both[1], world.now())["checkpoint"] is None
    assert (await run(world, "third"))["cache_miss"].endswith("its results were deleted.")


def attempt_of(run_id="scheduled__1", fingerprint="f", **fields):
    usual = {
        "image": f"trainer@{A}",
        "command": "train {results_dir} {job_id}",
        "spec": {"a": {"b": 1}},
        **ONLY_RESULTS,
    }
    attempt = Plan(parse_job(usual | fields), ClusterRef(), "tao").first_attempt(run_id)
    attempt.origin = TaskRef("", "nightly", run_id, "train")
    attempt.preparation = Preparation(data=[DataSet("s3://lake/coco/", fingerprint)])
    return attempt


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"image": f"mirror/trainer:2@{A}", "run_timeout": 9, "tags": {"a": "b"}, "parent_job": "x"}, []),
        ({"image": "trainer:1"}, ["the image"]),
        ({"fingerprint": "g"}, ["the data s3://lake/coco/"]),
        ({"spec": {"a": {"b": 1, "c": None}}}, ["spec.a.c"]),
        ({"spec": {"a": {"b": True}}}, ["spec.a.b"]),
        ({"spec": {"a.b": 1}}, ["spec.a.b"]),
        ({"env_vars": {"A": ""}, "secrets": {"KEY": "env:PATH"}}, ["env_vars.A", "secrets"]),
        ({"results_root": "/results/kept"}, ["results_root"]),
    ],
)
def test_what_counts_as_a_change(fields, expected):
    assert changes(attempt_of(), attempt_of("scheduled__2", **fields)) == expected


@pytest.mark.parametrize("name", ["{run}", "2027-01-0{day}", "2027010{day}T000000/out"])
def test_a_folder_that_is_named_after_its_run_is_no_change(name):
    def night(day):
        folder = "/results/" + name.format(run=f"manual__{day}", day=day)
        return attempt_of(f"manual__{day}", results_root=None, results_dir=folder, command=f"train --out {folder}/a")

    assert changes(night(1), night(2)) == []


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"results_root": "/results/runs"}, "anything on the volume at /results"),
        ({"fingerprint": None}, "has no fingerprint"),
        ({"resume": True, "results_root": None, "results_dir": "/results"}, "earlier model"),
        ({"pod_overlay": {"spec": {"initContainers": [{"name": "a", "image": "a:1"}]}}}, "image a:1"),
        ({"pod_overlay": {"spec": {"volumes": [{"name": "a", "configMap": {"name": "a"}}]}}}, "ConfigMap"),
    ],
)
def test_what_cannot_be_compared_is_a_doubt(fields, why):
    [doubt] = doubts(attempt_of(**fields))
    assert why in doubt
    assert not list(doubts(attempt_of(results_root="/results/runs", data=["/results/coco"])))


@pytest.mark.parametrize(
    ("fields", "unlisted"),
    [
        ({"command": "train --init=/results/base.pt"}, "/results/base.pt"),
        ({"command": ["python", "/results/src/train.py"]}, "/results/src/train.py"),
        ({"pre_commands": ["cp /results/more/*.csv ."]}, "/results/more"),
        ({"env_vars": {"LABELS": "/results/runs/labels"}}, "/results/runs/labels"),
        ({"spec": {"test": ["/results/sets/coco-2"]}}, "/results/sets/coco-2"),
        ({"command": "train /results/sets /results/sets/coco/$PART/a {results_dir}/a /usr/share/a"}, None),
        ({"env_vars": {"HF_HOME": "/results/hf", "TRITON_CACHE_DIR": "/results/triton"}}, None),
        ({"command": "train /results/in/a", "inputs": {"/results/in": "s3://lake/a/"}, "data": ["/results/in"]}, None),
    ],
)
def test_listing_one_path_does_not_vouch_for_another_that_the_job_names(fields, unlisted):
    attempt = attempt_of(**{"results_root": "/results/runs", "data": ["/results/sets/coco"]} | fields)
    attempt.preparation = Preparation(data=[DataSet("/results/sets/coco", "f")])
    assert [doubt.split()[2] for doubt in doubts(attempt)] == ([f"{unlisted},"] if unlisted else [])


@simulated
async def test_the_results_of_another_job_need_no_listing(world):
    answering(world)
    model = (await run(world, "train"))["checkpoint"]
    first, second = [await run(world, key, f"echo {model}") for key in "ab"]
    assert second["cached_from"] == first["id"]
    assert "It names /results/coco-202401," in (await run(world, "c", "echo /results/coco-202401"))["cache_miss"]


def test_tao_needs_no_data_key_where_its_specs_paths_have_fingerprints():
    spec = {"dataset": {"train_data_sources": [{"image_dir": "/results/coco"}]}, "export": {"onnx_file": "/results/a"}}
    attempt = attempt_of(command="dino train -e {config_path}", spec=spec, results_root="/results/runs")
    assert list(doubts(attempt)) == [
        "It names /results/coco, which has no fingerprint. List what it reads under `data`."
    ]
    attempt.preparation = Preparation(data=[DataSet("/results/coco", "f")])
    assert not list(doubts(attempt))


def test_the_folder_in_which_tao_keeps_its_classes_needs_no_fingerprint():
    spec = {"dataset": {"root_dir": "/results/digits", "train_dataset": {"images_dir": "/results/digits/train"}}}
    attempt = attempt_of(command="classification_pyt train -e {config_path}", spec=spec, results_root="/results/runs")
    attempt.preparation = Preparation(data=[DataSet("/results/digits/train", "f")])
    assert not list(doubts(attempt))
