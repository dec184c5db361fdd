"""Which TAO a job runs, as far as its image's tag or its `tao_version` tells."""

import re
from typing import NamedTuple

# Those whose config classes are in `data/`, the newest first.
VERSIONS = ("7.3.0", "7.2.0", "7.1.0", "7.0.1", "7.0.0", "6.26.3")
# With a digest behind it a tag means nothing, so it must end the name.
_TAG = re.compile(r"[^@]*:(\d+\.\d+\.\d+)-(pyt|deploy)")


class Release(NamedTuple):
    """`version` is one of VERSIONS. Unless it is `certain`, it is only the nearest to what the job runs."""

    version: str
    image: str  # pyt or deploy, as in NVIDIA's tags.
    certain: bool


def is_deploy_image(image: object) -> bool:
    return isinstance(image, str) and "deploy" in image.rpartition("/")[2]


def release_of(image: object, tao_version: object, action: str) -> Release:
    """`image` and `tao_version` may be values that Airflow has yet to resolve."""
    tag = _TAG.fullmatch(image) if isinstance(image, str) else None
    kind = tag[2] if tag else "deploy" if is_deploy_image(image) or action == "gen_trt_engine" else "pyt"
    named = str(tao_version or (tag[1] if tag else ""))
    if same := [version for version in VERSIONS if f"{version}.".startswith(f"{named}.") and "." in named]:
        return Release(same[0], kind, certain=True)
    wanted = _numbers(named) or _numbers(VERSIONS[0])
    return Release(next((each for each in VERSIONS if _numbers(each) <= wanted), VERSIONS[-1]), kind, certain=False)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")] if re.fullmatch(r"\d{1,4}(\.\d{1,4})*", version) else []
