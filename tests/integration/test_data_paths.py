"""The fingerprint of a path on a volume, with GNU's tools under dash and with busybox's."""

import os
import shutil

import pytest

from tao_airflow.state.data import InputState
from tao_airflow.state.preparation import Preparation
from tao_airflow.transfers.fingerprints import reports_in
from tests.support.fetcher import ODD, Fetcher

FILES = {"a": "1", f"sub/{ODD}": "22", "line\n//;feed": "333", "-n": "", "Z": "4", os.fsdecode(b"\xff"): "5"}
GNU = {"PATH": "/usr/bin:/bin", "LC_ALL": "en_US.UTF-8", "TZ": "JST-9"}


def make(folder, names):
    for name in names:
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(FILES[name])
        os.utime(file, ns=(0, 1_700_000_000_123_456_789))
    return folder


@pytest.fixture
def lister(tmp_path):
    shell = Fetcher(tmp_path)
    (tmp_path / "work").mkdir()

    def report(path, **variables):
        shell.env |= variables
        assert shell.sh("sh", "/tao/config/list-data.sh", "job", str(path)) == 0
        return reports_in(shell.output.splitlines()).get(0, shell.output)

    return report


def test_the_same_files_have_one_fingerprint_in_any_order_place_and_image(lister, tmp_path):
    first = lister(make(tmp_path / "one", FILES))
    other = make(tmp_path / "other place", reversed(FILES))
    (other / ".tao-set.source").touch()
    (other / "dangling").symlink_to("nowhere")
    assert first == lister(other) == lister(other, **GNU)
    assert (len(first.fingerprint), first.files, first.size) == (32, "6", "8")


@pytest.mark.parametrize("variables", [{}, GNU])
def test_every_kind_of_change_gives_another_fingerprint(lister, tmp_path, variables):
    folder, outside = make(tmp_path / "set", FILES), make(tmp_path / "outside", ["a"])
    changes = [
        lambda: None,
        lambda: os.utime(folder / "a", ns=(0, 1_700_000_000_999_000_000)),
        lambda: (folder / "Z").rename(folder / "Y"),
        lambda: (folder / "line\n/;feed").rename(folder / "line\n/;fed"),
        lambda: shutil.rmtree(folder / "sub"),
        lambda: (folder / "link").symlink_to(outside),
        lambda: (outside / "a").write_text("behind the link"),
    ]
    found = set()
    for change in changes:
        change()
        found.add(lister(folder, **variables).fingerprint)
    assert len(found - {""}) == len(changes)


@pytest.mark.parametrize("variables", [{}, GNU])
def test_what_the_listing_cannot_tell_is_unknown(lister, tmp_path, variables):
    folder = make(tmp_path / "set", ["a"])
    assert lister(folder / "a", **variables).fingerprint
    os.utime(folder / "a", (0, 0))
    assert lister(folder)[:3] == ("", "1", "1")
    make(folder, ["Z"]).joinpath("loop").symlink_to(".")
    assert lister(folder)[:3] == ("", "", "")
    assert lister(folder / "none") == "tao: NoPath: 0\n"


@pytest.mark.parametrize("path", ["sets", "sets/coco", "sets/coco/sub"])
def test_a_job_holds_an_input_that_another_fetched_to_its_path(lister, tmp_path, path):
    make(tmp_path / "sets/coco", FILES)
    (readers := tmp_path / "sets/.tao-coco.readers").mkdir()
    assert lister(tmp_path / path).fingerprint
    assert (readers / "job").read_text() == "path\n"


@pytest.mark.parametrize("is_held", [True, False])
def test_a_pod_starts_only_while_its_job_holds_the_inputs_state(pod, is_held):
    (readers := pod.root / "data/.tao-my set.readers").mkdir()
    (readers / ("job" if is_held else "another")).touch()
    held = {"preparation": Preparation(input_states={"/data/my set": InputState("a" * 32, reader="job")})}
    code = pod.run(
        "echo trained", inputs={"/data/my set": "s3://lake/set/"}, results_root="/data/results", attempt=held
    )
    assert (code, pod.report["note"], "trained" in pod.lines) == (
        (0, "", True) if is_held else (1, "DataChanged", False)
    )
