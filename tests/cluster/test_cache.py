"""`cache` and `resume` on real pods, with the digests that containerd reports."""

import shutil

import pytest

from tao_airflow_sandbox import images
from tests.support import wheels

TRAIN = """echo trained; step=$(($(cat "${TAO_RESUME_FROM:-/dev/null}") + 1))
echo $step >"$TAO_RESULTS_ROOT/step-$step.pt"; echo "{\\"accuracy\\": 0.$step}" >>"$TAO_METRICS_FILE" """
JOB = {"checkpoint": "*.pt", "cache": True}


def night(tao, **fields):
    return tao.status(tao.watch(tao.launch(TRAIN, **fields)).result().id)


def test_a_job_runs_again_only_once_its_results_or_its_data_have_changed(tao):
    (data := tao.space.volume / "coco").mkdir()
    (data / "1.jpg").write_text("one")
    first, cached = (night(tao, **JOB, data=["/data/coco"]) for _ in range(2))
    assert (cached["cached_from"], cached["gpu_hours"], tao.pods(cached["id"])) == (first["id"], 0, [])
    assert (cached["checkpoint"], cached["metrics"]) == (f"{first['results_dir']}/step-1.pt", {"accuracy": 0.1})
    assert first["image_digest"].startswith("sha256:")
    assert "trained" in tao.logs(cached["id"])

    (data / "2.jpg").write_text("two")
    assert night(tao, **JOB, data=["/data/coco"])["cache_miss"].endswith("the data /data/coco.")


@pytest.mark.extended
def test_in_a_bucket_a_fixed_folder_is_cached_or_resumed_but_never_taken_over(tao, bucket):
    job = JOB | {"results_dir": f"{bucket.url}/nightly", "s3_conn_id": "lake", "volumes": []}
    first, cached = night(tao, **job), night(tao, **job)
    assert (first["state"], cached["cached_from"]) == ("COMPLETE", first["id"])
    bucket.put("nightly/step-1.pt", b"1\n\n")
    changed = night(tao, **job)
    assert changed["cache_miss"].endswith("not whole: step-1.pt is gone or was changed.")
    assert (changed["reason"], changed["checkpoint"]) == ("EarlierCheckpoint", None)
    resumed = night(tao, **job, resume=True)
    assert (resumed["resumed_from"], resumed["checkpoint"]) == (first["id"], f"{bucket.url}/nightly/step-2.pt")


@pytest.mark.extended
def test_a_new_release_of_a_requirement_is_a_change(tao):
    folder = shutil.copytree(wheels.wheels(), tao.space.volume / "wheels")
    (newest := folder / wheels.wheel("six-1.17.0").name).unlink()
    (tao.space.volume / "coco").write_text("data")
    job = JOB | {"image": images.TRAINER, "env_vars": {"PYTHONPATH": f"{images.CACHE_MOUNT}/{wheels.pip().name}"}}
    job |= {"requirements": ["--no-index", "--find-links /data/wheels", "six"], "data": ["/data/coco"]}
    first, cached = night(tao, **job), night(tao, **job)
    assert cached["cached_from"] == first["id"]
    shutil.copy(wheels.wheel("six-1.17.0"), newest)
    assert night(tao, **job)["cache_miss"].endswith("the versions of the requirements.")
