"""What a bucket holds of a job's checkpoints, with the real rclone and MinIO."""

import shutil

import pytest

from tao_airflow.job.checkpoint_patterns import as_regex
from tests.support.checkpoint_files import ZIP, dcp, safetensors, trainer, write
from tests.support.fetcher import Fetcher


class Pod(Fetcher):
    def __init__(self, root, minio, bucket, pattern, **variables):
        root.mkdir()
        super().__init__(root)
        self.results, self.url = root / "work/results", f"s3://{bucket}/run"
        self.env |= {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
        self.env |= {"AWS_ENDPOINT_URL": minio.endpoint, "TAO_RESULTS_ROOT": str(self.results), "TAO_JOB_ID": "job"}
        self.env |= {"TAO_RUN_UPLOAD_TO": self.url, "TAO_RUN_CHECKPOINTS": as_regex(pattern), "TAO_RUN_TRAINING": "job"}
        self.env |= {"NNODES": "1", "NODE_RANK": "0"} | variables
        assert self.sh("sh", "/tao/config/fetch.sh", "fetch", self.url) == 0, self.output
        assert self.sh("sh", "/tao/config/upload.sh", "remember") == 0, self.output

    def upload(self, files=None, exit_code=1, ago=1000):
        write(self.results, files or {}, ago)
        assert self.sh("sh", "/tao/config/upload.sh", "finish", "0", str(exit_code)) == 0, self.output

    @property
    def files(self):
        return {str(path.relative_to(self.results)) for path in self.results.rglob("*") if path.is_file()}


class Bucket:
    def __init__(self, minio, folder):
        self._minio, self._folder, self._name = minio, folder, minio.bucket()

    def pod(self, pattern="checkpoint-*", **variables):
        return Pod(self._folder / str(len(list(self._folder.iterdir()))), self._minio, self._name, pattern, **variables)

    def put(self, name, text):
        self._minio.client.put_object(Bucket=self._name, Key=f"run/{name}", Body=text)

    def get(self, name):
        return self._minio.client.get_object(Bucket=self._name, Key=f"run/{name}")["Body"].read()

    @property
    def files(self):
        listed = self._minio.client.list_objects_v2(Bucket=self._name).get("Contents", [])
        return {each["Key"].removeprefix("run/") for each in listed if "/tao-logs/" not in each["Key"]}


@pytest.fixture
def bucket(minio, tmp_path):
    return Bucket(minio, tmp_path)


def test_a_torn_file_never_replaces_a_whole_one_whatever_its_suffix(bucket):
    whole = {
        "a.weights": ZIP,
        "b.dat": safetensors(),
        "c.json": b'{"a": 1}',
        "d.msgpack": b"\0" * 99,
        "e.txt": b"1 2 3",
    }
    (pod := bucket.pod()).upload(whole | {"train.log": "one\n"}, exit_code=0)
    pod.upload({name: content[:-3] for name, content in whole.items()} | {"train.log": "one\ntwo"}, 137, ago=0)
    assert ({name: bucket.get(name) for name in whole}, bucket.get("train.log")) == (whole, b"one\ntwo")
    assert pod.output.count("may be half-written, and is not uploaded") == 5


def test_a_save_on_sigterm_goes_up_whole_and_a_cut_one_gets_no_marker(bucket):
    (pod := bucket.pod()).upload(trainer(1) | dcp("checkpoint-2"), 143, ago=4)
    assert bucket.files == pod.files
    pod.upload(trainer(3) | {"checkpoint-3/model.safetensors": safetensors()[:-1]}, 143)
    assert pod.files - bucket.files == {"checkpoint-3/model.safetensors", "checkpoint-3/trainer_state.json"}


def test_a_mark_of_an_unfinished_save_holds_the_marker_back_and_is_never_stored(bucket):
    (pod := bucket.pod("*.ckpt")).upload({"a-unfinished": ""} | dcp("a.ckpt"))
    assert bucket.files == {"a.ckpt/__0_0.distcp"}
    (pod.results / "a-unfinished").unlink()
    pod.upload()
    assert bucket.files == set(dcp("a.ckpt"))


def test_a_folder_that_is_being_saved_over_keeps_its_whole_copy(bucket):
    (pod := bucket.pod("last")).upload(dcp("last"))
    pod.upload({"last/__0_0.distcp": ZIP + ZIP}, ago=500)
    assert bucket.get("last/__0_0.distcp") == ZIP
    pod.upload({"last/.metadata": "new"}, ago=400)
    assert (bucket.get("last/__0_0.distcp"), bucket.get("last/.metadata")) == (ZIP + ZIP, b"new")


def test_what_the_program_deleted_goes_once_its_successor_is_whole(bucket):
    (pod := bucket.pod()).upload(trainer(1) | {"it's *a* [b]": "x"})
    shutil.rmtree(pod.results / "checkpoint-1")
    (pod.results / "it's *a* [b]").unlink()
    pod.upload(trainer(2) | {"checkpoint-2/optimizer.pt": ZIP[:-30]})
    assert bucket.files > set(trainer(1))
    pod.upload({"checkpoint-2/optimizer.pt": ZIP})
    assert bucket.files == set(trainer(2))


def test_a_marker_waits_for_every_rank_and_a_deleted_folder_goes_whole(bucket):
    first, second = (bucket.pod("step*", NNODES="2", NODE_RANK=rank) for rank in "01")
    first.upload(dcp("step1"))
    assert bucket.files == {"step1/__0_0.distcp"}
    second.upload({"step1/__1_0.distcp": ZIP[:-30]})
    first.upload()
    assert (bucket.files, "has no marker there" in first.output) == ({"step1/__0_0.distcp"}, True)
    second.upload({"step1/__1_0.distcp": ZIP})
    first.upload()
    assert bucket.files == {*dcp("step1"), "step1/__1_0.distcp"}
    shutil.rmtree(first.results / "step1")
    first.upload(dcp("step2"), exit_code=0)
    assert bucket.files == set(dcp("step2"))


def test_a_retry_fetches_the_furthest_whole_checkpoint_and_the_best_that_it_names(bucket):
    others = {"notes/checkpoint-1.txt": "x", "it's *a* [b]": "x"}
    needed = trainer(100, best_model_checkpoint="/tao/work/results/checkpoint-20") | trainer(20)
    unneeded = trainer(2) | trainer(10) | trainer(90) | trainer(110, without="trainer_state.json")
    bucket.pod().upload(others | needed | unneeded, exit_code=0)
    assert bucket.pod().files == bucket.files
    retry = bucket.pod(TAO_RUN_RETRY="Attempt 2")
    assert retry.files == {*others, *needed}
    assert (retry.root / "work/not-restored").read_text() == "it lacks trainer_state.json|checkpoint-110\n"
    retry.upload()
    assert bucket.files == {*others, *needed, *unneeded}
    assert bucket.pod(TAO_RUN_RETRY="Attempt 3", TAO_RUN_REFUSED="1-1|checkpoint-100").files > set(trainer(90))


def test_what_a_retry_left_in_the_bucket_goes_once_it_is_outdated_and_its_successor_is_whole(bucket):
    bucket.pod().upload(trainer(1) | trainer(10) | trainer(20), exit_code=0)
    retry = bucket.pod(TAO_RUN_RETRY="Attempt 2")
    (retry.root / "work/outdated").write_text("checkpoint-1\ncheckpoint-20\n")
    retry.upload(trainer(30) | {"checkpoint-30/optimizer.pt": ZIP[:-30]})
    assert bucket.files > set(trainer(1))
    retry.upload({"checkpoint-30/optimizer.pt": ZIP})
    assert bucket.files == set(trainer(10) | trainer(20) | trainer(30))


def test_a_link_to_a_folder_is_a_link_in_a_retry_and_a_copy_in_the_end(bucket):
    write((pod := bucket.pod()).results, trainer(1) | trainer(2) | trainer(3))
    (pod.results / "the best").symlink_to("checkpoint-1/")
    (pod.results / "itself").symlink_to(".")
    pod.upload()
    assert bucket.files == {*trainer(1), *trainer(2), *trainer(3), "tao-checkpoints/job/links-0"}
    retry = bucket.pod(TAO_RUN_RETRY="Attempt 2")
    assert (retry.results / "the best").resolve() == retry.results / "checkpoint-1"
    write(outside := retry.root / "outside", {"data set": "x"}, 1000)
    write(retry.root / "work", {"began": ""}, 500)
    write(outside, {"model.txt": "y"}, 100)
    (retry.results / "out").symlink_to(outside)
    before = bucket.files
    retry.upload(exit_code=0)
    assert bucket.files - before == {
        "out/model.txt",
        *(name.replace("checkpoint-1", "the best") for name in trainer(1)),
    }
    assert (bucket.pod(TAO_RUN_RETRY="This job").results / "the best").is_symlink()


def test_a_pod_that_was_replaced_uploads_and_deletes_nothing_more(bucket):
    (old := bucket.pod(TAO_RUN_TURN="1000 1")).upload(trainer(1))
    bucket.put("tao-logs/job/.owner-0", "1000 2 other-pod\n")
    shutil.rmtree(old.results / "checkpoint-1")
    write(old.results, trainer(2))
    assert (old.sh("sh", "/tao/config/upload.sh", "finish", "0", "0"), bucket.files) == (1, set(trainer(1)))
