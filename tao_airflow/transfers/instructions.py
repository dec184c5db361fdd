"""What the transfer scripts in `templates/pod/` are told: where each input comes from and goes, and what to skip."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from tao_airflow.errors import InvalidInput
from tao_airflow.job.clouds import in_bucket, is_whole_bucket
from tao_airflow.job.documents.nested import walk
from tao_airflow.job.documents.pointers import with_value
from tao_airflow.job.model import TaoJob, fit_for_json
from tao_airflow.job.values import ARCHIVE_SUFFIXES, EARLIER_FILES, is_within
from tao_airflow.state.data import InputState

CONFIG, WORK = "/tao/config", "/tao/work"
RCLONE = ("sh", f"{CONFIG}/rclone.sh")

_TRANSFER_VARIABLE = re.compile(
    r"(AWS|RCLONE)_\w+|HF_(TOKEN|ENDPOINT)|NGC_(KEY|ENDPOINT)|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
    r"|GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT_KEY|PRIVATE_KEY|BASE_URL)"
    r"|AZURE_(STORAGE_\w+|CLIENT_\w+|TENANT_ID|AUTHORITY_HOST|FEDERATED_TOKEN_FILE)"
)
_PART = r"\w[-\w.]*"
_HF = re.compile(
    rf"hf://(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>{_PART}/{_PART})"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<name>.*))?"
)
_NGC = re.compile(
    rf"ngc://(?P<org>{_PART})/(?:(?P<team>{_PART})/)?(?P<model>{_PART}):(?P<version>\w[-\w.+]*)(?:[/#](?P<name>.*))?"
)


class Source(NamedTuple):
    """`version` is a whole NGC version named as a file: its only file, or else its folder.

    `either` is what an earlier stage left in a bucket: a checkpoint may be a file or a folder.
    """

    shape: Literal["file", "folder", "archive", "version", "either"]
    address: str
    base: str  # rclone's name for it in a bucket, or the path on the hub under which its files are.
    other: str = ""  # Hugging Face's list of files (less the commit), or NGC's `base` for those who have a key.
    name: str = ""  # Its path in the repository or version.


def source_of(path: str, address: str) -> Source:
    unpacked = address.endswith(ARCHIVE_SUFFIXES) and not path.endswith(ARCHIVE_SUFFIXES)
    source = Source("folder" if address.endswith("/") else "archive" if unpacked else "file", address, "")
    if in_bucket(address):
        shape = "folder" if is_whole_bucket(address) else source.shape
        shape = "either" if shape == "file" and is_within(path, EARLIER_FILES) else shape
        return source._replace(base=rclone_remote(address), shape=shape)
    if found := _HF.fullmatch(address):
        return _on_hugging_face(source, found)
    if found := _NGC.fullmatch(address):
        return _on_ngc(source, found)
    form = (
        "hf://[datasets/]owner/name[@revision][/path]"
        if address.startswith("hf://")
        else "ngc://org[/team]/model:version[/path]"
    )
    raise InvalidInput(f"The input {address} is not of the form {form}. Write it so.")


def _on_hugging_face(source: Source, found: re.Match[str]) -> Source:
    kind, revision, name = found["kind"] or "models", unquote(found["revision"] or "main"), found["name"] or ""
    shape = source.shape if name else "folder"
    base = f"{kind}/{found['repo']}/resolve/{quote(revision, safe='')}".removeprefix("models/")
    tree = f"api/{kind}/{found['repo']}/tree/{quote(name.rstrip('/'), safe='')}"
    return Source(shape, source.address, base, tree, name)


def at_commit(address: str, commit: str) -> str:
    """A Hugging Face address with that commit in place of its branch or tag."""
    found = _HF.fullmatch(address)
    assert found
    return f"{address[: found.end('repo')]}@{commit}{address[max(found.end('repo'), found.end('revision')) :]}"


def _on_ngc(source: Source, found: re.Match[str]) -> Source:
    team, version, name = found["team"], f"{found['model']}/versions/{found['version']}", found["name"] or ""
    if ".." in name.split("/") or name.startswith("/"):
        raise InvalidInput(f"The input {source.address} has a path that leads out of its version. Write it in full.")
    public = f"v2/models/{found['org']}/{f'{team}/' if team else ''}{version}"
    private = f"v2/org/{found['org']}/{f'team/{team}/' if team else ''}models/{version}"
    return Source(
        source.shape if name or source.shape == "folder" else "version", source.address, public, private, name
    )


def rclone_remote(address: str) -> str:
    return address.replace("://", ":", 1)


def is_transfer_variable(name: str) -> bool:
    """Whether a variable of the job also concerns the containers that only move its data."""
    return _TRANSFER_VARIABLE.fullmatch(name) is not None


def check_inputs(job: TaoJob) -> None:
    for path, address in job.inputs.items():
        shape, mount = source_of(path, address).shape, job.mount_of(path)
        if mount and mount.path == path and not (mount.volume and shape in ("folder", "archive")):
            raise InvalidInput(f"The input {address} would take the place of the mount {path}. Use a path below it.")


def scratch_inputs(job: TaoJob) -> dict[str, str]:
    """The inputs that are on no volume: each one's path in the pod, and its path in the scratch volume."""
    return {path: f"inputs/{number}" for number, path in enumerate(job.inputs) if not job.volume_of(path)}


def staging_command(
    job: TaoJob,
    results_dir: str,
    seen: Mapping[str, InputState] | None = None,
    reader: str = "job",
    ended: list[str] | None = None,
) -> list[str]:
    """`seen` has the states to find again. `reader` names the job's holds, and `ended` those that can go."""

    def action(path: str) -> str:
        volume = job.volume_of(path)
        return "verify" if not volume else "fill" if volume.mount_path == path else "keep"

    options = [f"--reader={reader}", *([] if ended is None else [f"--ended={' '.join(ended)}"])]
    return _command([*options, "stage"], job, results_dir, [(action(path), path, path) for path in job.inputs], seen)


def fetch_command(job: TaoJob, results_dir: str, seen: Mapping[str, InputState] | None = None) -> list[str]:
    inputs = [("fetch", path, f"{WORK}/{place}") for path, place in scratch_inputs(job).items()]
    return _command(["fetch"], job, results_dir, inputs, seen)


def _command(
    mode: list[str],
    job: TaoJob,
    results_dir: str,
    inputs: list[tuple[str, str, str]],
    seen: Mapping[str, InputState] | None,
) -> list[str]:
    states = [(seen or {}).get(path, InputState()) for _, path, _ in inputs]
    again = " ".join(f"{each.fingerprint}:{each.newest}" if each.fingerprint else "-" for each in states)
    words = [
        "sh",
        f"{CONFIG}/fetch.sh",
        *([f"--seen={again}"] if seen else []),
        *mode,
        results_dir if in_bucket(results_dir) else "",
    ]
    for action, path, target in inputs:
        # Staging has taken out those that are absent, and the spec names the others.
        need = "optional" if "stage" in mode and not seen and path in job.optional_inputs else "required"
        words += [action, need, *source_of(path, job.inputs[path]), target]
    return words


def staged_fields(job: TaoJob, absent: set[str], commits: dict[str, str]) -> dict[str, Any]:
    """The fields that change with what staging found out about some addresses.

    An absent input goes, and spec values that name it become null. One that each pod fetches is pinned to its commit.
    """
    gone = [path for path in job.optional_inputs if job.inputs[path] in absent]
    inputs = {path: address for path, address in job.inputs.items() if path not in gone}
    for path in scratch_inputs(job):
        if commit := commits.get(inputs.get(path, "")):
            inputs[path] = at_commit(inputs[path], commit)
    spec = job.spec
    for at, value in walk(job.spec):
        if isinstance(value, str) and value.rstrip("/") in gone:
            spec = with_value(spec, at, None)
    optional = [path for path in job.optional_inputs if path not in gone]
    return fit_for_json({"spec": spec, "inputs": inputs, "optional_inputs": optional}) if inputs != job.inputs else {}


def exclusions(patterns: list[str]) -> list[str]:
    """`upload_excludes` as further tests for find. As in .gitignore, a slash before the end ties one to the top."""
    words = []
    for pattern in (".tao/*", *patterns):
        glob = re.sub(r"^(\*\*/|\.?/)", "", pattern).rstrip("/")
        anywhere = pattern.startswith("**/") or "/" not in pattern.rstrip("/")
        for start in ("./", "./*/") if anywhere else ("./",):
            for spelling in dict.fromkeys((glob, glob.replace("/**/", "/"))):
                words += ["-o", "-path", start + spelling, *(["-type", "d"] if pattern.endswith("/") else [])]
    return words
