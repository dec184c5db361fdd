"""Nights of training, evaluation and promotion on the sandbox, with a real MLflow."""

import pytest
from airflow.sdk.exceptions import TaskDeferred

from tests.support.promotion import promote, scaling_model, task_context
from tests.support.tiers import extended

pytestmark = pytest.mark.xdist_group("mlflow")
# A model is a word, and the test set says what each word scores.
EVALUATE = 'echo "{\\"acc\\": $(sed -n "s/^$(cat %s) //p" /data/test/scores)}" >>"$TAO_METRICS_FILE"'


def test_a_champion_is_evaluated_once_more_on_new_data_and_replaced(tao, mlflow):
    def night(word, scores):
        (tao.space.volume / "test").mkdir(exist_ok=True)
        (tao.space.volume / "test/scores").write_text(scores)
        trained = tao.run(f'echo {word} >"$TAO_RESULTS_ROOT/{word}.pt"', checkpoint="*.pt")
        return trained["id"], tao.run(EVALUATE % trained["checkpoint"], data=["/data/test"])["id"]

    old, evaluation = night("old", "old 0.9\n")
    assert promote(old, "nightly", evaluation=evaluation)["promoted"]

    (new, evaluation), context = night("new", "old 0.57\nnew 0.88\n"), task_context()
    for _ in range(2):  # The second is a retry.
        with pytest.raises(TaskDeferred):
            promote(new, "nightly", context, evaluation=evaluation, deferrable=True)
    rematch = context["ti"].pushed["job_id"]
    verdict = {"name": "nightly", "version": "2", "promoted": True, "value": 0.88, "holder_value": 0.57}
    assert promote(new, "nightly", context, evaluation=evaluation) == verdict
    assert (len(tao.store.ids()), tao.status(rematch)["metrics"]) == (5, {"acc": 0.57})
    assert (context["ti"].pushed["job_id"], mlflow.artifacts("nightly", "2")) == (new, {"new.pt": b"new\n"})

    mlflow.call("registered-models/alias", {"name": "nightly", "alias": "champion", "version": "1"})
    assert (promote(new, "nightly", evaluation=evaluation), len(tao.store.ids())) == (verdict, 5)
    tao.assert_clean()


@pytest.mark.parametrize("part", [extended("export/model.onnx"), extended("export")])
def test_a_model_in_a_bucket_is_copied(tao, mlflow, minio, monkeypatch, part):
    monkeypatch.setenv("AIRFLOW_CONN_DATA", minio.connection(f"http://{tao.space.sandbox.expose(minio.port)}"))
    bucket, model = minio.bucket(), scaling_model(3).SerializeToString()
    trained = tao.run(
        """echo '{"acc": 1}' >>"$TAO_METRICS_FILE" """, results_root=f"s3://{bucket}/r", s3_conn_id="data"
    )
    minio.put(bucket, f"r/{trained['id']}/export/model.onnx", model)
    promote(trained["id"], bucket, source=f"{trained['results_dir']}/{part}")
    files = mlflow.artifacts(bucket, "1")
    assert (files["model.onnx"], "MLmodel" in files) == (model, True)
    tao.assert_clean()
