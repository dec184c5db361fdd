"""Real TAO takes each network from training to an ONNX file. `make test-networks` runs this, and CI does not."""

import re
import subprocess
from pathlib import Path

import pytest

from tao_airflow.job.model import parse_job
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.training.pipeline.tao_jobs import product
from tao_airflow_sandbox import images
from tests.support import tao_data

pytestmark = pytest.mark.timeout(1800)
PATIENCE = 900
PIPELINES_PAGE = Path(__file__).parents[2] / "docs/pipelines.md"
STAGES = ("train", "evaluate", "export")
# One metric of training, and one of evaluation.
METRICS = {
    "classification_pyt": ("val_acc_1", "val_acc_1"),
    "dino": ("val_mAP50", "test_mAP50"),
    "rtdetr": ("val_mAP50", "test_mAP50"),
    "segformer": ("val_miou", "test_miou"),
    "mae": ("ACC_all", "ACC_all"),
    "pose_classification": ("val_acc", "accuracy"),
    "optical_inspection": ("val_acc", "test_acc"),
}
RUN_ONNX = """
import sys, numpy, onnxruntime
model = onnxruntime.InferenceSession(sys.argv[1])
shapes = {each.name: [size if isinstance(size, int) else 1 for size in each.shape] for each in model.get_inputs()}
outputs = model.run(None, {name: numpy.ones(shape, "float32") for name, shape in shapes.items()})
assert outputs and all(output.size and numpy.isfinite(output).all() for output in outputs), outputs
"""


def training_job(tao, network, **fields):
    spec = tao_data.write(network, tao.space.volume / "set", "/data/set", epochs=2)
    return tao.job(f"{network} train -e {{config_path}}", image=images.TAO, spec=spec, gpu_count=1, **fields)


def complete(tao, job):
    job_id = tao.watch(tao.submit(**job)).result(PATIENCE).id
    status = tao.status(job_id)
    assert (status["state"], status["attempt"]) == ("COMPLETE", 1), tao.logs(job_id)[-4000:]
    return status


def on_volume(tao, path):
    return tao.space.volume / Path(path).relative_to("/data")


@pytest.mark.parametrize("network", tao_data.NETWORKS)
def test_a_network_is_trained_evaluated_and_exported(tao, real_tao, network):
    job = training_job(tao, network)
    pipeline = Pipeline(STAGES, None, None, None, tao.folder, None)
    pipeline.check(parse_job(job))
    training = complete(tao, job)
    assert on_volume(tao, training["checkpoint"]).is_file()
    assert METRICS[network][0] in training["metrics"]

    def stage(name):
        files = {"checkpoint": training["checkpoint"]}
        return complete(tao, pipeline.job_of(name, parse_job(job), files, training["id"]).to_dict())

    assert METRICS[network][1] in stage("evaluate")["metrics"]
    export = stage("export")
    onnx_file = on_volume(tao, product("export", export["id"], export["results_dir"])["onnx_file"])
    done = subprocess.run(["python", "-c", RUN_ONNX, onnx_file], env=real_tao, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_trained_classifier_teaches_a_student_that_the_later_stages_use(tao, real_tao):
    job = training_job(tao, "classification_pyt", checkpoint="best")
    job["spec"]["dataset"]["test_dataset"] = {"images_dir": "/data/set/val"}
    recipe = {}
    exec(re.search(r"```python\n(DROP_COPIES.*?)```", PIPELINES_PAGE.read_text(), re.S)[1], recipe)
    student = recipe["stage_overrides"]
    pipeline = Pipeline(("train", "distill", "evaluate", "inference"), student, None, None, tao.folder, None)
    pipeline.check(parse_job(job))

    def stage(name, model):
        return complete(tao, pipeline.job_of(name, parse_job(job), {"checkpoint": model["checkpoint"]}).to_dict())

    distilled = stage("distill", complete(tao, job))
    assert "/distill/model_epoch_" in distilled["checkpoint"]
    assert stage("evaluate", distilled)["metrics"]["val_acc_1"] == pytest.approx(distilled["metrics"]["val_acc_1"])
    assert list(on_volume(tao, stage("inference", distilled)["results_dir"]).glob("inference/*.csv"))


def test_two_nodes_train_one_model(tao, real_tao):
    tao.configure(nccl_probe_timeout=600)
    apart = {"labelSelector": {"matchLabels": {"tao-airflow/role": "job"}}, "topologyKey": "kubernetes.io/hostname"}
    overlay = {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}}
    training = complete(tao, training_job(tao, "dino", num_nodes=2, pod_overlay=overlay))

    assert {pod.node for pod in tao.store.attempt(training["id"]).pods.values()} == {"gpu-1", "gpu-2"}
    assert "GLOBAL_RANK: 1, MEMBER: 2/2" in tao.logs(training["id"], "--rank", "1")
    # Four images in batches of two are one step an epoch when two ranks share them, and two for a rank alone.
    assert on_volume(tao, training["checkpoint"]).resolve().name == "model_epoch_001_step_00002.pth"
    assert "val_mAP50" in training["metrics"]
