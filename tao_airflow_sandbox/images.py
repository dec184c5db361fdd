"""The sandbox's container images, assembled as archives that `ctr images import` reads."""

import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path

from tao_airflow_sandbox import binaries, host
from tao_airflow_sandbox.cache import cached
from tao_airflow_sandbox.real_tao import environment as tao

PAUSE = "sandbox.local/pause:1"
BUSYBOX = "sandbox.local/busybox:1"
TRAINER = "sandbox.local/stand-in-trainer:1"
RCLONE = "sandbox.local/rclone:1"
TAO = f"sandbox.local/tao-cpu:{tao.VERSION}-pyt"
# Where every container sees the host's cache. TAO's 2 GB stay there, and may arrive after the sandbox has started.
CACHE_MOUNT = "/opt/sandbox-cache"
TAO_COMMANDS = """
    action_recognition bevfusion centerpose classification_pyt clip deformable_detr depth_net dino dinov3 grounding_dino
    mae mal mask2former mask_grounding_dino ml_recog nvdinov2 ocdnet ocrnet oneformer optical_inspection pointpillars
    pose_classification radio re_identification rtdetr segformer sparse4d stylegan_xl video_clip visual_changenet
""".split()  # noqa: SIM905

_STAND_IN = Path(__file__).parent / "stand_in"
NVIDIA_SMI = Path(__file__).with_name("nvidia-smi.sh")
_TAO_LAUNCHER = Path(tao.__file__).with_name("launcher.sh")
_WITHOUT_GPU = tao.WITHOUT_GPU / "sitecustomize.py"
_C_LIBRARY = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2")
_PATH = "PATH=/usr/local/bin:/usr/bin:/bin"
_NETWORKS = ("dino", "classification_pyt")
_UNUSED_PYTHON = re.compile(
    r"/(test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|distutils|pydoc_data|venv|config-3[^/]*)/"
    r"|/(_tkinter|_test|_sqlite3|_curses|nis\.)[^/]*\.so$"
)


class _Layer:
    """An image's only layer. Every one starts with busybox."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._names = {"."}
        busybox = _busybox()
        self.copy(busybox, "bin/busybox")
        applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
        for applet in applets:
            self.link(f"bin/{applet}", "busybox")
        # conda-forge's rclone needs no library, but does need the loader. With that in every image, it can be
        # copied from one container to another like the static one of the official image.
        for loader in _shared_libraries([Path("/bin/sh")]):
            if loader.name.startswith("ld-"):
                self.copy(loader, str(loader.relative_to("/")))
        self.write("opt/simulated-gpus/nvidia-smi", NVIDIA_SMI.read_bytes(), 0o755)  # For a job to put on its PATH.
        self.link("usr/bin/env", "/bin/busybox")
        self.write("etc/passwd", b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n", 0o644)
        self.write("etc/group", b"root:x:0:\nnogroup:x:65534:\n", 0o644)
        self._add("root", tarfile.DIRTYPE, 0o700)
        self._add("tmp", tarfile.DIRTYPE, 0o1777)

    def copy(self, source: Path, name: str) -> None:
        # Python trusts a .pyc only while its source keeps its time.
        self.write(name, source.read_bytes(), 0o755, int(source.stat().st_mtime))

    def write(self, name: str, content: bytes, mode: int, mtime: int = 0) -> None:
        self._add(name, tarfile.REGTYPE, mode, content=content, mtime=mtime)

    def link(self, name: str, target: str) -> None:
        self._add(name, tarfile.SYMTYPE, 0o777, target=target)

    def _add(self, name: str, kind: bytes, mode: int, content: bytes = b"", target: str = "", mtime: int = 0) -> None:
        if name in self._names:
            return
        self._add(str(Path(name).parent), tarfile.DIRTYPE, 0o755)
        self._names.add(name)
        entry = tarfile.TarInfo(name)
        entry.type, entry.mode, entry.size, entry.linkname, entry.mtime = kind, mode, len(content), target, mtime
        self._archive.addfile(entry, io.BytesIO(content))


def archives() -> list[Path]:
    """Every image that runs anywhere, built unless it is in the cache."""
    trainer_inputs = [*binaries.PACKAGES["python"], *(path.read_text() for path in _stand_in_sources())]
    return [
        _image(PAUSE, {"Cmd": ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep 999999999 & wait"]}),
        _image(BUSYBOX, {"Cmd": ["/bin/sh"]}),
        _image(TRAINER, {"Cmd": ["/bin/bash"]}, _add_trainer, trainer_inputs),
        _image(RCLONE, {"Entrypoint": ["rclone"]}, _add_rclone, binaries.PACKAGES["rclone"]),
    ]


def tao_archive() -> Path:
    """Unlike the others, this image works only in a runtime that provides CACHE_MOUNT."""
    variables = [_PATH, "MPLCONFIGDIR=/tmp/matplotlib", *map("=".join, tao.VARIABLES.items())]
    inputs = [*binaries.PACKAGES["python"], tao.location().name, _TAO_LAUNCHER.read_text(), _WITHOUT_GPU.read_text()]
    return _image(TAO, {"Cmd": ["/bin/bash"], "Env": variables}, _add_tao, [*inputs, *variables])


def _image(
    tag: str, start: dict[str, list[str]], fill: Callable[[_Layer], None] | None = None, inputs: Iterable[str] = ()
) -> Path:
    def build(folder: Path) -> None:
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as archive:
            files = _Layer(archive)
            if fill:
                fill(files)
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": {"Env": [_PATH], **start},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
        members = {
            "layer.tar": layer.getvalue(),
            "config.json": json.dumps(config).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }
        with tarfile.open(folder / "image.tar", "w") as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))

    name = tag.split("/")[1].split(":")[0]
    recipe = [Path(__file__).read_text(), NVIDIA_SMI.read_text(), str(_busybox().stat().st_mtime), *inputs]
    return cached(f"image-{name}", recipe, build) / "image.tar"


def _add_rclone(layer: _Layer) -> None:
    layer.copy(binaries.prefix("rclone") / "bin/rclone", "usr/local/bin/rclone")


def _add_trainer(layer: _Layer) -> None:
    prefix = binaries.prefix("python")
    library = prefix / "lib/python3.11"
    subprocess.run(
        [prefix / "bin/python3.11", "-I", "-m", "compileall", "-q", "-x", _UNUSED_PYTHON.pattern, library],
        capture_output=True,
    )
    programs = [prefix / "bin/python3.11", prefix / "bin/bash"]
    modules = [
        path
        for path in sorted(library.rglob("*"))
        if path.is_file() and not _UNUSED_PYTHON.search(f"/{path.relative_to(library)}")
    ]
    extensions = [path for path in modules if path.suffix == ".so"]
    _copy_from(prefix, [*programs, *modules, *_shared_libraries([*programs, *extensions])], layer)
    for alias in ("python", "python3"):
        layer.link(f"usr/local/bin/{alias}", "python3.11")
    layer.link("bin/bash", "/usr/local/bin/bash")
    for source in _stand_in_sources():
        layer.copy(source, f"usr/local/lib/python3.11/site-packages/stand_in/{source.name}")
    for network in _NETWORKS:
        script = f"#!/usr/local/bin/python3\nfrom stand_in.command import main\nraise SystemExit(main({network!r}))\n"
        layer.write(f"usr/local/bin/{network}", script.encode(), 0o755)


def _add_tao(layer: _Layer) -> None:
    prefix = binaries.prefix("python")
    bash = prefix / "bin/bash"
    libraries = _shared_libraries([bash])
    system = next(path.parent for path in libraries if path.name == _C_LIBRARY[0])
    _copy_from(prefix, [bash, *libraries, *(system / name for name in _C_LIBRARY)], layer)
    layer.link("bin/bash", "/usr/local/bin/bash")
    layer.link("opt/tao", f"{CACHE_MOUNT}/{tao.location().name}")
    layer.copy(_WITHOUT_GPU, f"opt/without-gpu/{_WITHOUT_GPU.name}")
    layer.copy(_TAO_LAUNCHER, "usr/local/bin/python")
    for command in ("python3", "torchrun", *TAO_COMMANDS):
        layer.link(f"usr/local/bin/{command}", "python")


def _copy_from(prefix: Path, paths: list[Path], layer: _Layer) -> None:
    for path in paths:
        # What is not from conda-forge is the host's C library, which keeps its place.
        inside = Path("usr/local") / path.relative_to(prefix) if path.is_relative_to(prefix) else path.relative_to("/")
        layer.copy(path, str(inside))


def _shared_libraries(files: list[Path]) -> list[Path]:
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True, env={"PATH": host.SYSTEM_PATH}).stdout
    paths = {Path(found) for found in re.findall(r"(?:=> |\t)(/.*) \(0x", listing)}
    return sorted({path.parent.resolve() / path.name if ".." in path.parts else path for path in paths})


def _stand_in_sources() -> list[Path]:
    return sorted(_STAND_IN.glob("*.py"))


def _busybox() -> Path:
    return Path(host.program("busybox") or "/bin/busybox")
