"""Copies the TensorBoard event files in a job's results. They only grow, so a copy's size says what is new."""

import re
from pathlib import Path

from tao_airflow.engine.helper_jobs.idle_pod import Pod
from tao_airflow.job.clouds import in_bucket
from tao_airflow.transfers.instructions import CONFIG, rclone_remote

_RCLONE = f"sh {CONFIG}/rclone.sh"
# A job that has not begun has no results, and one that runs deletes folders while they are being listed.
_LIST_VOLUME = """[ -e "$1" ] || exit 0
cd "$1" && { find . -type f -name '*tfevents*' -exec stat -c '%s;%n' {} + || true; }"""
_LIST_BUCKET = f"""{_RCLONE} lsf --recursive --files-only --format sp --include '*tfevents*' "$1/" || [ $? = 3 ]"""
_READ_VOLUME = 'tail -c "+$(($2 + 1))" "$1" | head -c "$3"'
_READ_BUCKET = f'{_RCLONE} cat --offset "$2" --count "$3" "$1" || [ $? = 3 ]'
_ENTRY = re.compile(r"([0-9]{1,18});(?:\./)?(.*tfevents[^/]*)")


async def copy_what_is_new(pod: Pod, results: str, folder: Path) -> int:
    """Returns how many event files there are."""
    lister, reader = (_LIST_BUCKET, _READ_BUCKET) if in_bucket(results) else (_LIST_VOLUME, _READ_VOLUME)
    source, listing = rclone_remote(results) if in_bucket(results) else results, bytearray()
    await pod.check(lister, source, stdout=listing.extend)
    sizes = _sizes_in(bytes(listing))
    for name, size in sizes.items():
        if (copied := _prepare(folder / name, size)) < size:
            with (folder / name).open("ab", buffering=0) as copy:
                await pod.check(reader, f"{source}/{name}", str(copied), str(size - copied), stdout=copy.write)
    return len(sizes)


def _sizes_in(listing: bytes) -> dict[str, int]:
    """The job has chosen these names, and they must not lead out. One that is not UTF-8 cannot be asked for."""
    entries = filter(None, map(_ENTRY.fullmatch, listing.decode(errors="replace").split("\n")))
    return {
        entry[2]: int(entry[1])
        for entry in entries
        if not {"", ".."} & set(entry[2].split("/")) and not re.search("[\0\ufffd]", entry[2])
    }


def _prepare(copy: Path, size: int) -> int:
    """The bytes that the copy has. One that is longer than the file is of an earlier file."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if copy.exists() and copy.stat().st_size > size:
        copy.unlink()
    return copy.stat().st_size if copy.exists() else 0
