"""Inputs on a volume, and inputs that each pod fetches, while their source changes. With real rclone and MinIO."""

import io
import os
import tarfile
from pathlib import Path

import pytest

from tao_airflow.job.model import parse_job
from tao_airflow.job.values import EARLIER_FILES
from tao_airflow.transfers.fingerprints import readers_in, reports_in
from tao_airflow.transfers.instructions import fetch_command, staging_command
from tests.support.fetcher import ODD, Fetcher
from tests.support.hubs import Hubs
from tests.support.tiers import extended

FIRST = {"same": "1", f"odd;/{ODD}": "odd", "line\nfeed": "x", "old/gone": "2", "edited": "abc", "kind/a": "3"}
SECOND = {"same": "1", f"odd;/{ODD}": "odd", "line\nfeed": "y", "new/one": "4", "edited": "xyz"}


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def read(path):
    if path.is_file():
        return path.read_text()
    found = {str(each.relative_to(path)): each for each in path.rglob("*")}
    assert not [name for name, each in found.items() if each.is_dir() and not any(each.iterdir()) and name[0] != "."]
    return {name: each.read_text() for name, each in found.items() if each.is_file() and not name.startswith(".tao-")}


class Site(Fetcher):
    """One input, whose source is a `folder`, an `archive` or a `file`. At the `root` it is the whole volume."""

    def __init__(self, root, minio, shape="folder", place="below"):
        super().__init__(root)
        self.minio, self.bucket, self.shape = minio, minio.bucket(), shape
        self.env |= {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
        self.env["AWS_ENDPOINT_URL"] = minio.endpoint
        self.address = f"s3://{self.bucket}/" + {"folder": "set/", "archive": "set.tar", "file": "set.txt"}[shape]
        self.volume = root / "volume"
        self.volume.mkdir()
        self.path = self.volume if place == "root" else self.volume / "set"
        self.own = f"{self.volume}/.tao-{'root' if place == 'root' else 'set'}"

    def publish(self, files):
        """Returns what a job should then find."""
        if self.shape == "folder":
            for key in self.minio.contents(self.bucket):
                self.minio.client.delete_object(Bucket=self.bucket, Key=key)
            for name, text in files.items():
                self.minio.put(self.bucket, f"set/{name}", text)
        else:
            body = tar(files) if self.shape == "archive" else repr(files)
            self.minio.put(self.bucket, self.address.rpartition("/")[2], body)
        return repr(files) if self.shape == "file" else files

    def job(self, path):
        fields = {"volumes": [{"claim": "data", "mount_path": str(self.volume)}], "results_root": "s3://b/r"}
        return parse_job({"image": "trainer:1", "command": "true", "inputs": {str(path): self.address}, **fields})

    def try_staging(self, reader="job", ended=(), seen=None, path=None):
        path = str(path or self.path)
        ended = None if ended is None else list(ended)
        return self.sh(*staging_command(self.job(path), "/results", seen and {path: seen}, reader, ended))

    def stage(self, *arguments, **options):
        assert self.try_staging(*arguments, **options) == 0, self.output
        return reports_in(self.output.splitlines())[0]

    def place_of(self, report):
        return self.path if report.copy == "path" else self.volume / f"{self.own}.copies/{report.copy}/data"

    def in_a_pod(self, report):
        return self.sh(*fetch_command(self.job("/in"), "/results", {"/in": report.state("job")}))


@pytest.fixture
def site(tmp_path, minio):
    return Site(tmp_path, minio)


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ("folder", "below"),
        extended("archive", "root"),
        extended("folder", "root"),
        extended("archive", "below"),
        extended("file", "below"),
    ],
)
def test_each_job_keeps_its_state_and_states_go_with_their_last_reader(tmp_path, minio, shape, place):
    site = Site(tmp_path, minio, shape, place)
    first = site.publish(FIRST)
    monday = site.stage("monday", None)
    second = site.publish(SECOND)
    assert site.try_staging("tuesday", None) == 0
    assert (list(readers_in(site.output.splitlines())), reports_in(site.output.splitlines())) == (["monday"], {})
    tuesday = site.stage("tuesday")

    assert monday.fingerprint != tuesday.fingerprint
    assert (read(site.path), read(site.place_of(tuesday))) == (first, second)
    if shape == "folder":
        assert "3 of its 5 files" in site.output
        assert (site.path / "same").samefile(site.place_of(tuesday) / "same")

    third = site.publish(SECOND | {"kind": "a file now"})
    wednesday = site.stage("wednesday", ["monday", "tuesday"])
    assert (wednesday.copy, read(site.path)) == ("path", third)
    assert shape != "folder" or "1 of its 6 files" in site.output
    assert not Path(f"{site.own}.copies").exists()
    assert [each.name for each in Path(f"{site.own}.readers").iterdir()] == ["wednesday"]


def test_the_same_bytes_have_one_fingerprint_however_and_whenever_they_are_read(site):
    site.publish(FIRST)
    kept = site.stage("train")
    site.publish(dict(reversed(FIRST.items())))
    site.env |= {"LC_ALL": "de_DE.UTF-8", "TZ": "JST-9"}
    again = site.stage("evaluate", None)
    assert "fetching" not in site.output
    assert kept[:3] == again[:3] == site.stage(path="/in")[:3] == (kept.fingerprint, "6", "10")


@pytest.mark.extended
def test_files_that_no_job_fetched_outlive_an_update(site):
    site.publish(FIRST)
    site.stage("monday")
    (site.path / "old/notes").write_text("mine")
    site.publish(SECOND)
    site.stage("tuesday", ["monday"])
    assert read(site.path) == SECOND | {"old/notes": "mine"}


def edit(data):
    """As a job that prepares its data in place."""
    if data.is_file():
        data.write_text("cropped")
    else:
        (data / "edited").write_text("cropped")
        (data / f"odd;/{ODD}").unlink()
        (data / "odd;").rmdir()
        os.utime(data / "line\nfeed", (1, 1))
    return read(data)


@pytest.mark.parametrize(
    ("shape", "place"),
    [("folder", "root"), extended("folder", "below"), extended("archive", "below"), extended("file", "below")],
)
def test_no_job_takes_anothers_edits_for_the_source_and_none_loses_its_own(tmp_path, minio, shape, place):
    site = Site(tmp_path, minio, shape, place)
    source = site.publish(FIRST)
    first = site.stage("first")
    edited = edit(site.path)

    second = site.stage("second")
    assert (second.fingerprint, read(site.place_of(second)), read(site.path)) == (first.fingerprint, source, edited)
    assert "tao: Edited: " in site.output
    assert shape != "folder" or ("3 of its 6 files" in site.output and "Edited: 3 of the files" in site.output)

    edit(site.place_of(second))
    third = site.stage("third")
    assert (read(site.place_of(third)), read(site.place_of(second))) == (source, edited)

    last = site.stage("last", ["first", "second", "third"])
    assert (last.copy, read(site.path), "fetching" in site.output) == ("path", source, False)
    kept = {"set": "cropped"} if shape == "file" else {"edited": "cropped", "line\nfeed": "x"}
    assert read(Path(f"{site.own}.edited")) == kept
    site.stage("again", None)
    assert "Edited" not in site.output


@pytest.mark.extended
@pytest.mark.parametrize("shape", ["folder", "archive", "file"])
def test_edits_in_a_copy_outlive_it(tmp_path, minio, shape):
    site = Site(tmp_path, minio, shape)
    site.publish({"a": "1"})
    site.stage("first")
    source = site.publish({"a": "2"})
    copy = site.place_of(site.stage("second"))
    (copy if shape == "file" else copy / "a").write_text("cropped")

    site.stage("last", ["first", "second"])
    assert (read(site.path), copy.exists(), "tao: Edited: " in site.output) == (source, False, True)
    assert read(Path(f"{site.own}.edited")) == {"set" if shape == "file" else "a": "cropped"}


@pytest.mark.extended
@pytest.mark.parametrize("is_outdated", [False, True])
def test_files_that_a_job_added_to_a_copy_outlive_it(site, is_outdated):
    site.publish({"same": "1", "a": "1"})
    site.stage("first")
    source = site.publish({"same": "1", "a": "2"})
    copy = site.place_of(site.stage("second"))
    (copy / "cache").mkdir()
    (copy / "cache/labels").write_text("mine")
    if is_outdated:
        source = site.publish({"same": "1", "a": "3"})
        site.stage("third")

    site.stage("last", ["first", "second", "third"])
    assert (read(site.path), copy.exists(), "tao: Edited: " in site.output) == (source, False, True)
    assert read(Path(f"{site.own}.edited")) == {"cache/labels": "mine"}


@pytest.mark.extended
def test_a_folder_that_took_the_place_of_a_single_file_makes_way(tmp_path, minio):
    site = Site(tmp_path, minio, "file")
    source = site.publish(FIRST)
    site.stage("first")
    site.path.unlink()
    site.path.mkdir()
    (site.path / "part").write_text("mine")
    site.stage("last", ["first"])
    assert (read(site.path), read(Path(f"{site.own}.edited"))) == (source, {"set/part": "mine"})


@pytest.mark.extended
@pytest.mark.parametrize("overlaps", [False, True])
def test_folders_and_links_that_took_the_place_of_fetched_files_make_way(site, overlaps):
    source = site.publish(dict.fromkeys(["same", "unpacked", "emptied", "linked", "moved/a", "packed/a"], "1"))
    site.stage("first")
    kept, elsewhere = Path(f"{site.own}.edited"), site.volume / "elsewhere"
    for name in ("unpacked", "emptied", "linked", "packed/a"):
        (site.path / name).unlink()
    (site.path / "emptied/inner").mkdir(parents=True)
    (site.path / "linked").symlink_to(site.path / "same")
    (site.path / "moved").rename(elsewhere)
    (site.path / "moved").symlink_to(elsewhere)
    (site.path / "packed").rmdir()
    for each in (site.path / "unpacked/part", site.path / "packed", elsewhere / "a"):
        each.parent.mkdir(exist_ok=True)
        each.write_text("mine")
    for each in (kept / "unpacked", kept / "packed/a"):
        each.parent.mkdir(exist_ok=True)
        each.write_text("an earlier edit")

    if overlaps:
        assert read(site.place_of(site.stage("second"))) == source
    site.stage("last", ["first", "second"])
    assert (read(site.path), read(elsewhere)) == (source, {"a": "mine"})
    assert read(kept) == {"unpacked/part": "mine", "packed": "mine", "linked": "1"}
    assert (kept / "moved").readlink() == elsewhere


@pytest.mark.extended
def test_an_update_that_died_halfway_is_finished(site):
    site.publish(FIRST)
    site.stage("monday")
    site.publish(SECOND)
    script = site.root / "config/copies.sh"
    whole = script.read_text()
    script.write_text(whole.replace('fi && pass_description "$1"', "fi && unlock && exit 9"))
    assert site.try_staging("tuesday", ["monday"]) == 9
    script.write_text(whole)
    site.publish(FIRST)
    site.stage("wednesday")
    assert read(site.path) == FIRST


@pytest.mark.parametrize("files", [extended(FIRST), SECOND])
def test_what_an_earlier_release_fetched_is_taken_over_and_left_to_its_jobs(site, files):
    site.publish(FIRST)
    assert site.sh("sh", "/tao/config/rclone.sh", "copy", "--use-server-modtime", site.address, str(site.path)) == 0
    (site.volume / ".tao-set.source").write_text(f"{site.address}\n")
    if files is SECOND:
        site.minio.client.delete_object(Bucket=site.bucket, Key="set/old/gone")
        site.minio.put(site.bucket, "set/edited", "longer")
        files = {name: text for name, text in FIRST.items() if name != "old/gone"} | {"edited": "longer"}
    report = site.stage()
    assert (read(site.path), read(site.place_of(report))) == (FIRST, files)
    assert ("fetching" not in site.output) if files is FIRST else ("1 of its 5 files" in site.output)
    assert (site.stage(ended=["earlier-release"]).copy, read(site.path)) == ("path", files)


@pytest.mark.parametrize("unrecorded", [(), extended(("listing", "files", "fingerprint"))], ids=["now", "0.1.0"])
def test_a_source_that_is_gone_or_refuses_is_not_taken_for_unchanged(site, unrecorded):
    site.publish({"a": "1"})
    site.stage()
    for name in unrecorded:
        Path(f"{site.own}.{name}").unlink()
    site.publish({})
    assert site.try_staging("next") == 65
    assert f"tao: MissingInput: {site.address} does not exist" in site.output
    site.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    assert (site.try_staging(), read(site.path)) == (69, {"a": "1"})


def test_a_pod_fetches_the_state_that_staging_saw_or_nothing(site):
    site.publish(FIRST)
    report = site.stage(path="/in")
    site.minio.put(site.bucket, "set/added", "later")
    assert site.in_a_pod(report) == 0, site.output
    assert read(site.root / "work/inputs/0") == FIRST

    site.minio.put(site.bucket, "set/edited", "xyz")
    assert site.in_a_pod(report) == 66
    assert site.try_staging(seen=report.state("job")) == 66
    assert (f"tao: DataChanged: {site.address}" in site.output, site.path.exists()) == (True, False)


@pytest.mark.extended
def test_a_file_that_changes_during_the_download_is_never_kept(site):
    site.publish({"a": "1"})
    script = site.root / "config/fetch.sh"
    meddle = f'echo 2 | rclone rcat {site.address}a; download "$1"'
    script.write_text(script.read_text().replace('download "$1"', meddle))
    assert (site.try_staging(), site.path.exists()) == (66, False)


@pytest.mark.extended
def test_the_jobs_own_filter_still_chooses_the_files(site):
    site.publish({"a.png": "1", "b.txt": "2"})
    site.env["RCLONE_INCLUDE"] = "*.png"
    assert (site.stage().files, read(site.path)) == ("1", {"a.png": "1"})


def test_a_checkpoint_that_turns_out_to_be_a_folder_has_the_folders_fingerprint(site):
    site.publish(FIRST)
    folder, site.address = site.stage(path="/in"), site.address.rstrip("/")
    assert site.stage(path=f"{EARLIER_FILES}/checkpoint") == folder


@pytest.fixture
def hubs(site):
    server = Hubs()
    site.env |= dict.fromkeys(("HF_ENDPOINT", "NGC_ENDPOINT"), f"http://127.0.0.1:{server.port}/")
    yield server
    server.close()


def test_of_a_branch_that_moves_only_the_changed_files_are_fetched(site, hubs):
    site.address = "hf://datasets/org/set/train/"
    files = {"README.md": "1", f"train/{ODD}": "odd", "train/a": "1", "train/b": "2"}
    hubs.push("datasets/org/set", files, commit="a" * 40)
    first = site.stage()
    hubs.push("datasets/org/set", files | {"README.md": "2"}, commit="b" * 40)
    assert site.stage()[:3] == (first.fingerprint, "3", "5")

    hubs.push("datasets/org/set", {f"train/{ODD}": "odd", "train/a": "3"}, commit="c" * 40)
    hubs.requests.clear()
    assert (site.stage().fingerprint != first.fingerprint, read(site.path)) == (True, {ODD: "odd", "a": "3"})
    assert [path.rpartition("/")[2] for _, path, _ in hubs.requests if path.startswith("/cdn")] == ["a"]


@pytest.mark.parametrize("address", ["ngc://nvidia/dino:v1", f"hf://org/net@{'a' * 40}/net.pth"])
def test_a_kept_version_or_commit_is_not_asked_for_again(site, hubs, address):
    site.address, hubs.versions = address, {"models/nvidia/dino/versions/v1": {"net.pth": "weights"}}
    hubs.push("org/net", {"net.pth": "weights"}, commit="a" * 40)
    first = site.stage("train")
    hubs.requests.clear()
    assert (site.stage("evaluate")[:3], hubs.requests, read(site.path)) == (first[:3], [], "weights")
    assert first.data_set(address).fingerprint
