import asyncio
import os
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
