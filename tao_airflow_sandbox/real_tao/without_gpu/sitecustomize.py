"""All that is changed to run TAO without a GPU. Python loads this file at its start, from PYTHONPATH.

No file of TAO is edited. Each function below adjusts one module, right after that is imported.
"""

import gc
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import SimpleNamespace
from typing import Any


def keep_tensors_on_the_cpu(torch: Any) -> None:
    """TAO moves tensors and models to "cuda" by name, and compares NUM_GPU_PER_NODE with the number of devices."""
    move = torch.Tensor.to

    def on_cpu(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return move(tensor, *map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})

    torch.Tensor.to = to
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.set_device = lambda _: None
    if gpus := os.environ.get("NUM_GPU_PER_NODE"):
        torch.cuda.device_count = lambda: int(gpus)


def train_on_the_cpu(lightning: Any) -> None:
    """One process for each GPU that TAO asks for. Synchronised batch normalisation exists only for GPUs."""
    create = lightning.Trainer.__init__

    def create_for_cpu(trainer: Any, **options: Any) -> None:
        devices = options.get("devices", 1)
        processes = len(devices) if isinstance(devices, list) else devices
        create(trainer, **options | {"accelerator": "cpu", "devices": processes, "sync_batchnorm": False})

    lightning.Trainer.__init__ = create_for_cpu
    gc.freeze()  # The modules so far stay, and collecting them at the exit would take seconds.


def skip_the_cuda_kernel(functions: Any) -> None:
    """Deformable attention's kernel needs CUDA to load. TAO has its own PyTorch version for tensors on the CPU."""
    functions.load_ops = lambda *_: None


def gather_on_the_cpu(comm: Any) -> None:
    """The ranks' results meet in tensors that are made on "cuda". Only this module gets other factories."""
    torch = comm.torch
    comm.torch = SimpleNamespace(**vars(torch))
    comm.torch.tensor = lambda *args, **kwargs: torch.tensor(*args, **kwargs | {"device": "cpu"})
    comm.torch.empty = lambda *args, **kwargs: torch.empty(*args, **kwargs | {"device": "cpu"})


def leave_out_encryption(eff: Any) -> None:
    """TAO always imports nvidia-eff, which PyPI lacks for this Python, but calls it only for .tlt and .etlt files."""

    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError("Encrypted models need nvidia-eff, which only NVIDIA's image has. Use .pth files.")

    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Expression is the only one that TAO calls while it is imported.
        return (lambda *_: None) if name == "Expression" else type(name, (), {"__init__": refuse})

    eff.__getattr__ = attribute


ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "torch": keep_tensors_on_the_cpu,
    "pytorch_lightning": train_on_the_cpu,
    "nvidia_tao_pytorch.cv.deformable_detr.model.ops.functions": skip_the_cuda_kernel,
    "nvidia_tao_pytorch.core.distributed.comm": gather_on_the_cpu,
}


class Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        if name.partition(".")[0] == "eff":
            return ModuleSpec(name, loader, is_package=True)
        if name not in ADJUSTMENTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader = spec.loader
        execute = loader.exec_module
        loader.exec_module = lambda module: (execute(module), ADJUSTMENTS[name](module))
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    exec_module = staticmethod(leave_out_encryption)


sys.meta_path.insert(0, Importer())
gc.set_threshold(50_000)  # Looking for garbage would slow the loading of TAO.
