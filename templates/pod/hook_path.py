"""Has Python find sitecustomize.py and the job's `requirements` even after `export PYTHONPATH=…` in a script.

The line for that goes only where it ends with the pod, and never onto a volume.
"""

import contextlib
import site
from pathlib import Path

FOLDERS = ("/tao/work/hook", "/tao/work/packages")
LINE = f"import os, sys; sys.path[:0] = filter(os.path.isdir, sorted(set({FOLDERS}) - set(sys.path)))\n"


def is_the_pods_own(folder):
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return Path("/tao/work") in folder.parents or nearest.stat().st_dev == Path("/").stat().st_dev


for name in [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]:
    with contextlib.suppress(OSError):
        folder = Path(name).resolve()
        if is_the_pods_own(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "tao-airflow.pth").write_text(LINE)
            break
