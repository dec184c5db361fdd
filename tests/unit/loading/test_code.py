import asyncio
import os
import re
import subprocess

import pytest

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.shipping import selection
from tao_airflow.loading.shipping.archive import files_in, pack
from tests.support.fake.world import simulate

KEY = "-----BEGIN " + "PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----\n"
JOB = {"image": "trainer:1", "command": "train", "results_root": "s3://bucket/results"}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def shipped(*paths):
    return sorted(files_in(pack(list(map(str, paths))).archive))


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True, text=True).stdout


def test_what_is_shipped_is_what_git_would_add(tmp_path):
    names = ["a.py", "a.log", "keep.log", "data/x", "data/keep", "src/data/x", "src/b.pt", "src/c.pt", "out/a/b", "#x"]
    names += ["src/deep/b.pt", "src/only_here", "only_here", "local.txt", "sp ace.tmp", "src/build", "build/x"]
    ignores = {
        ".gitignore": "*.log\n!keep.log\ncode/out/**\n",
        "code/.gitignore": "\ufeff/data/*\r\n!/data/keep\r\n*.pt\r\n\\#x\r\n*.tmp  \r\nbuild/\r\n",
        "code/src/.gitignore": "!/b.pt\n/only_here\n",
    }
    git(tmp_path, "init")
    write(tmp_path, {f"code/{name}": "" for name in names} | ignores | {".git/info/exclude": "local.txt\n"})
    by_git = git(tmp_path / "code", "ls-files", "--others", "--exclude-standard").splitlines()
    assert shipped(tmp_path / "code") == sorted(by_git)
    assert 5 < len(by_git) < len(names)


def test_a_gitignore_that_powershell_wrote_counts(tmp_path):
    root = write(tmp_path, {".gitignore": "data/\r\n".encode("utf-16"), "data/x": "", "train.py": ""})
    assert shipped(root) == [".gitignore", "train.py"]


def test_a_folder_that_git_ignores_is_shipped_if_it_is_named(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "build/\n", "build/train.py": ""})
    assert shipped(tmp_path / "build") == ["train.py"]


def test_credentials_are_left_out_with_a_warning_unless_they_are_named(tmp_path):
    private = {".env": "A=1", "conf/.env.prod": "", ".aws/credentials": "", "id_rsa": "", "server.pem": KEY}
    private["account.json"] = '{"private_key": "' + KEY.replace("\n", "\\n") + '"}'
    harmless = {".env.example": "", "ca.pem": "-----BEGIN CERTIFICATE-----", "keys.py": f"HEADER = {KEY[:27]!r}"}
    root = write(tmp_path, private | harmless | {"env/pyvenv.cfg": "", "__pycache__/a.pyc": ""})
    assert shipped(root) == sorted(harmless)
    assert "'.env'" in selection.select_files([root]).warnings[0]
    assert shipped(root, tmp_path / ".env", tmp_path / "server.pem") == sorted([*harmless, ".env", "server.pem"])


def test_a_token_in_the_code_is_refused_with_its_line_unless_it_is_allowed(tmp_path):
    root = write(tmp_path, {"src/a.py": "password = args.password\nTOKEN = 'hf_" + "aB3dE5gH7j" * 3 + "'\n"})
    with pytest.raises(InvalidInput, match=r'code/src/a.py \(line 2\).*allow_literals: \["code/src/a.py"\]') as error:
        pack([root])
    assert "aB3d" not in str(error.value)
    assert pack([root], ["code/src"]).code.size


@pytest.mark.parametrize("target", ["../outside", "/etc/passwd", "sub/../../outside", "..", "../missing"])
def test_a_link_cannot_lead_out(tmp_path, target):
    write(tmp_path, {"outside": "", "code/sub/a": ""})
    (tmp_path / "code/link").symlink_to(target)
    with pytest.raises(InvalidInput, match="leads out of the job's code"):
        shipped(tmp_path / "code")


def test_the_same_content_has_the_same_hash_wherever_and_whenever_it_was_written(tmp_path):
    files = {"a.py": "print(1)", "b/c": b"\0\xff"}
    first, second = write(tmp_path / "one", files), write(tmp_path / "two", files)
    for root in (tmp_path / "one", tmp_path / "two"):
        (root / "link").symlink_to(root / "b/c")
    os.utime(tmp_path / "two/a.py", (1, 1))
    assert pack([first]).code == pack([second]).code
    (tmp_path / "two/a.py").chmod(0o700)
    assert files_in(pack([second]).archive)["a.py"] == (0o755, b"print(1)")


def test_too_much_is_refused_without_being_read_and_the_largest_files_are_named(tmp_path):
    root = write(tmp_path, {"train.py": ""})
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InvalidInput, match=r"the limit is 256. The largest files are data.bin \("):
        pack([root])


@pytest.mark.parametrize(
    ("names", "message"),
    [(["absent"], "cannot be read"), (["empty"], "no file to ship"), (["a", "b"], "would both be")],
)
def test_code_that_cannot_be_shipped_says_why(tmp_path, names, message):
    write(tmp_path, {"a/x": "1", "b/x": "2", "empty/.env": ""})
    with pytest.raises(InvalidInput, match=message):
        shipped(*(tmp_path / name for name in names))


def test_the_commit_is_recorded_and_whether_the_code_differs_from_it(tmp_path):
    root = write(tmp_path / "code", {"a.py": ""})
    assert pack([root]).code.git_commit is None
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A"]):
        git(tmp_path, *arguments)
    write(tmp_path, {"elsewhere": ""})
    code = pack([root]).code
    assert (code.git_commit, code.git_dirty) == (git(tmp_path, "rev-parse", "HEAD").strip(), False)
    write(tmp_path, {"code/a.py": "edited"})
    assert pack([root]).code.git_dirty


def test_paths_start_at_the_job_file_and_a_dag_cannot_ship_what_is_outside_its_folders(tmp_path):
    write(tmp_path, {"dags/jobs/job.yaml": "code: ../trainer"})
    job = load_job("jobs/job.yaml", base=tmp_path / "dags", folders=[tmp_path / "dags"], defaults=JOB)
    assert ([os.path.normpath(path) for path in job.code], job.infra_retries) == ([f"{tmp_path}/dags/trainer"], 3)
    with pytest.raises(InvalidInput, match="outside the folders that DAGs may read"):
        load_job(JOB | {"code": ["..", "jobs"]}, base=tmp_path / "dags", folders=[tmp_path / "dags"])


def test_code_is_stored_once_stays_as_it_was_for_a_retry_and_goes_with_its_last_record(tmp_path):
    async def scenario(world):
        def archives():
            return [key for key in world.files if key.endswith(".tar.gz")]

        root = write(tmp_path, {"train.py": "first"})
        first, second = [await world.submit("sleep 30", key=key, code=root, name="My Model") for key in "ab"]
        write(tmp_path, {"train.py": "edited"})
        watchers = asyncio.gather(world.watch(first), world.watch(second))
        await world.evict(*await world.pods(first, "Running"))
        retry, other = await watchers
        assert (retry.number, retry.code, retry.id[:9]) == (2, other.code, "my-model-")
        assert ("configmaps", f"{retry.id}-code-0") in world.api.created
        assert files_in(world.files[archives()[0]]) == {"train.py": (0o644, b"first")}

        for job_id, left in ((first, 1), (second, 0)):
            del world.files[f"runs/{job_id}/run.json"]
            await world.collect_garbage()
            assert len(archives()) == left
        assert not [key for key in world.files if key.startswith("code/")]

    simulate(scenario)


def commit(root, files):
    write(root, files)
    for arguments in (["init"], ["add", "--force", "."], ["commit", "-m", "A"]):
        git(root, *arguments)
    return root


def warnings_of(*paths):
    return " ".join(selection.select_files(list(map(str, paths))).warnings)


@pytest.fixture(params=["with git", "without git"])
def on_worker(request, monkeypatch):
    """Call it once the repository is made."""
    return lambda: request.param == "with git" or monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize("index_version", ["2", "4"])
def test_what_git_tracks_is_shipped_whatever_is_ignored(tmp_path, on_worker, index_version):
    tracked = ["pkg/logging_utils.py", "data/splits/train.txt", "data/special_tokens_map.json", "é/log\n"]
    commit(tmp_path, {".gitignore": "log*\ndata/\n!big.bin"} | {f"code/{name}": "" for name in tracked})
    git(tmp_path, "update-index", "--index-version", index_version)
    write(tmp_path, {"code/data/splits/big.bin": "", "code/logs/1.txt": ""})
    on_worker()
    assert (shipped(tmp_path / "code"), warnings_of(tmp_path / "code")) == (sorted(tracked), "")
    assert pack([str(tmp_path / "code")]).code.left_out == {"logs/": "ignored", "data/splits/big.bin": "ignored"}


def test_worktrees_submodules_and_nested_repositories_each_have_their_own_index(tmp_path, on_worker):
    library = commit(tmp_path / "library", {"log.py": ""})
    main, tree = commit(tmp_path / "main", {".gitignore": "log*\nvendor/", "log.py": ""}), tmp_path / "tree"
    for name in ("vendor/one", "two"):
        git(main, "-c", "protocol.file.allow=always", "submodule", "add", "--force", library, name)
    git(main, "commit", "-m", "B")
    git(main, "worktree", "add", tree)
    git(tree, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "vendor/one")
    commit(tree / "nested", {"log.py": ""})
    commit(tree / "vendor/clone", {"a.py": ""})
    write(tmp_path, {"main/.git/info/exclude": "notes", "tree/notes": "", "tree/nested/log.txt": ""})
    on_worker()
    assert shipped(tree) == [".gitignore", ".gitmodules", "log.py", "nested/log.py", "vendor/one/log.py"]
    assert "submodules that are not checked out: 'two'" in warnings_of(tree)


def test_all_of_a_commit_that_airflow_has_checked_out_and_pruned_is_tracked(tmp_path):
    root = write(tmp_path / "versions" / ("a" * 40), {"code/.gitignore": "log*", "code/log.py": ""})
    assert shipped(f"{root}/code") == [".gitignore"]
    git(tmp_path, "init", "--bare", "bare")
    assert shipped(f"{root}/code") == [".gitignore", "log.py"]


def test_sources_that_are_left_out_get_a_warning_and_data_does_not(tmp_path, on_worker):
    commit(tmp_path, {".gitignore": "*_pb2.py\nlib/\ndata/", "gone.py": "", "gone.txt": ""})
    write(tmp_path, {"pkg/api_pb2.py": "", "lib/nets/__init__.py": "", "data/x": ""})
    for name in ("gone.py", "gone.txt"):
        (tmp_path / name).unlink()
    on_worker()
    assert re.findall("'(.*?)'", warnings_of(tmp_path)) == ["lib/*.py", "pkg/api_pb2.py", "gone.py"]
    assert pack([str(tmp_path)]).code.left_out["gone.txt"] == "deleted"


def test_a_damaged_index_leaves_the_ignore_rules_and_a_warning(tmp_path):
    commit(tmp_path, {".gitignore": "log*", "log.py": ""})
    (tmp_path / ".git/index").write_bytes(b"DIRC\0\0\0\2\0\0\0\7")
    assert (shipped(tmp_path), "'log.py'" in warnings_of(tmp_path)) == ([".gitignore"], True)


def test_tracking_ships_no_credential_that_is_ignored(tmp_path):
    private = {".env": "", "conf/secrets.yaml": "", "hf_token.txt": "", "a.pem": KEY, "a.py": "hf_" + "aB3dE5gH7j" * 3}
    commit(tmp_path, private | {".gitignore": "*"})
    assert shipped(tmp_path) == [".gitignore"]
    assert pack([str(tmp_path)]).code.left_out == dict.fromkeys(private, "private")


@pytest.mark.parametrize(("limit", "most"), [("MAX_BYTES", 100), ("MAX_FILES", 3)])
def test_listing_tracked_data_and_links_in_gitignore_still_lets_the_job_run(tmp_path, monkeypatch, limit, most):
    (tmp_path / "link").symlink_to("../outside")
    commit(tmp_path, {".gitignore": "data/\nlink", "data/big": "x" * 90, "data/small": "x", "data/a.py": "x" * 50})
    monkeypatch.setattr(selection, limit, most)
    assert shipped(tmp_path) == [".gitignore", "data/a.py", "data/small"]
    assert "too large with them: 'data/big'" in warnings_of(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_FILES", 3)
    with pytest.raises(InvalidInput, match="more than 3 files"):
        shipped(write(tmp_path, dict.fromkeys("abcd", "")))


@pytest.mark.parametrize(
    ("names", "more"),
    [
        (["repo", "repo/pkg/api_pb2.py"], ["pkg/api_pb2.py"]),
        (["repo/conf/../pkg/api_pb2.py", "repo"], ["pkg/api_pb2.py"]),
        (["repo", "repo/conf/a.local"], ["a.local", "conf/a.local"]),
        (["repo", "repo/data"], ["data/train.py", "data/x", "data/pkg", "x"]),
        (["repo", "other/b.py"], ["b.py"]),
    ],
)
def test_what_is_named_within_a_named_folder_keeps_its_place(tmp_path, names, more):
    usual = [".gitignore", "pkg/__init__.py", "train.py"]
    ignored = ["pkg/api_pb2.py", "conf/a.local", "data/train.py", "data/x", "data/pkg", "../other/b.py"]
    write(tmp_path / "repo", {name: name for name in usual + ignored} | {".gitignore": "*_pb2.py\n*.local\ndata/"})
    code, archive = pack([str(tmp_path / name) for name in names])
    assert (sorted(files_in(archive)), files_in(archive)["train.py"][1]) == (sorted(usual + more), b"train.py")
    assert not code.left_out.keys() & {*more, f"{names[1].removeprefix('repo/')}/"}


def test_files_alone_are_at_the_top_and_below_another_also_in_their_place(tmp_path):
    write(tmp_path, {"train.py": "", "pkg/__init__.py": "", "pkg/util.py": "shared"})
    assert shipped(tmp_path / "pkg/util.py") == ["util.py"]
    files = files_in(pack([str(tmp_path / "train.py"), str(tmp_path / "pkg/util.py")]).archive)
    assert (len(files), files["util.py"][1], files["pkg/util.py"][1]) == (3, b"shared", b"shared")


def test_code_with_a_named_file_that_git_ignores_is_not_that_of_the_commit(tmp_path):
    write(commit(tmp_path, {".gitignore": "made.py", "a.py": ""}), {"made.py": ""})
    assert not pack([str(tmp_path), str(tmp_path / "a.py")]).code.git_dirty
    assert pack([str(tmp_path), str(tmp_path / "made.py")]).code.git_dirty
