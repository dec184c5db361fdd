from tests.support.tao import HELD

SHOW = "grep -r . /data/set | sort"


def test_a_changed_source_reaches_the_next_job_and_never_one_that_runs(tao, bucket):
    def files_read(job_id):
        return [line.removeprefix("/data/set/") for line in tao.logs(job_id).splitlines() if line.startswith("/data/")]

    for name in ("same", "edited", "gone"):
        bucket.put(f"set/{name}", "monday")
    (tao.space.volume / "labels").write_text("cat")
    fields = {"inputs": {"/data/set": f"{bucket.url}/set/"}, "s3_conn_id": "lake"}
    watcher = tao.watch(monday := tao.launch(f"{HELD}; {SHOW}", **fields))
    watcher.wait_for("started")
    bucket.put("set/edited", "tuesday")
    bucket.client.delete_object(Bucket=bucket.name, Key="set/gone")
    tuesday = tao.watch(tao.launch(SHOW, data=["/data/labels"], **fields)).result()
    tao.release()

    assert (watcher.result().outcome.state, tuesday.outcome.state) == ("COMPLETE", "COMPLETE")
    assert files_read(monday) == ["edited:monday", "gone:monday", "same:monday"]
    assert files_read(tuesday.id) == ["edited:tuesday", "same:monday"]
    source, labels = tao.status(tuesday.id)["data"]
    assert (source["files"], source["size"], labels["source"], labels["size"]) == (2, 13, "/data/labels", 3)
    before, after = tao.json("diff", monday, tuesday.id)["data"][f"{bucket.url}/set/"]
    assert None is not before != after == source["fingerprint"]

    wednesday = tao.watch(tao.launch(SHOW, **fields)).result()
    assert wednesday.preparation.data == tuesday.preparation.data[:1]
    assert {each.name: each.read_text() for each in (tao.space.volume / "set").iterdir()} == {
        "edited": "tuesday",
        "same": "monday",
    }
    assert not (tao.space.volume / ".tao-set.copies").exists()
    tao.assert_clean()
