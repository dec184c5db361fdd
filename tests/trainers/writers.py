"""Saves and loads with the real libraries, one line of JSON at a time. Every weight of a checkpoint equals its step."""

import functools
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import torch

WIDTH = 700


def model_at(step):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    return filled(model, step)


def filled(model, step):
    for each in model.parameters():
        each.data.fill_(step)
    return model


def step_of(weights):
    (step,) = {float(value) for each in weights for value in (each.min().item(), each.max().item())}
    return step


def adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.zeros(1, WIDTH)).sum().backward()
    optimizer.step()
    return optimizer


class Trainer:
    def __init__(self):
        from transformers import Trainer, TrainingArguments

        self.model = model_at(0)
        arguments = TrainingArguments("out", use_cpu=True, report_to=[], save_total_limit=2)
        self.trainer = Trainer(self.model, arguments, optimizers=(adam(self.model), None))
        self.trainer.create_scheduler(10)

    def save(self, folder, step):
        filled(self.model, step)
        self.trainer.args.output_dir, self.trainer.state.global_step = str(folder), step
        self.trainer._save_checkpoint(self.model, None)

    def load(self, path):
        self.trainer._load_from_checkpoint(str(path))
        self.trainer._load_optimizer_and_scheduler(str(path))
        self.trainer.state.load_from_json(path / "trainer_state.json")
        return self.model.parameters()


class Accelerate:
    def __init__(self):
        from accelerate import Accelerator

        self.accelerator, model = Accelerator(cpu=True), model_at(0)
        self.model, _ = self.accelerator.prepare(model, adam(model))
        self.accelerator.register_for_checkpointing(model_at(0))

    def save(self, folder, step):
        filled(self.model, step)
        self.accelerator.save_state(folder / f"step_{step}")
        rotate(folder / f"step_{step - 2}")

    def load(self, path):
        self.accelerator.load_state(path)
        return self.model.parameters()


class Lightning:
    def __init__(self):
        import lightning

        self.module = lightning.LightningModule()
        self.module.layers, self.trainer = model_at(0), lightning.Trainer(accelerator="cpu", logger=False)
        self.trainer.strategy.connect(self.module)

    def save(self, folder, step):
        filled(self.module, step)
        self.trainer.save_checkpoint(folder / f"epoch=0-step={step}.ckpt")
        rotate(folder / f"epoch=0-step={step - 2}.ckpt")

    def load(self, path):
        return torch.load(path)["state_dict"].values()


class Torch:
    def save(self, folder, step):
        torch.save(model_at(step).state_dict(), folder / f"model-{step}.weights")
        rotate(folder / f"model-{step - 2}.weights")

    def load(self, path):
        return torch.load(path).values()


class Dcp:
    def save(self, folder, step):
        import torch.distributed.checkpoint as dcp

        writer = dcp.FileSystemWriter(folder / f"step-{step}", single_file_per_rank=False)
        dcp.save(model_at(step).state_dict(), storage_writer=writer, no_dist=True)
        rotate(folder / f"step-{step - 2}")

    def load(self, path):
        import torch.distributed.checkpoint as dcp

        dcp.load(state := model_at(0).state_dict(), checkpoint_id=path, no_dist=True)
        return state.values()


class Safetensors:
    def save(self, folder, step):
        from safetensors.torch import save

        # In place, as save_file did up to version 0.7.
        with (folder / f"{step}.safetensors").open("wb") as file:
            data = save(model_at(step).state_dict())
            for at in range(0, len(data), 4096):
                file.write(data[at : at + 4096])
        rotate(folder / f"{step - 2}.safetensors")

    def load(self, path):
        from safetensors.torch import load_file

        return load_file(path).values()


class Keras:
    suffix = ".keras"

    def __init__(self):
        import keras

        self.model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(3))])

    def save(self, folder, step):
        self.model.set_weights([each * 0 + step for each in self.model.get_weights()])
        write = self.model.save if self.suffix == ".keras" else self.model.save_weights
        write(folder / f"model.{step:02}-0.{99 - step}{self.suffix}")
        rotate(folder / f"model.{step - 2:02}-0.{101 - step}{self.suffix}")

    def load(self, path):
        self.model.load_weights(path)
        return self.model.get_weights()


class Hdf5(Keras):
    suffix = ".weights.h5"


class Orbax:
    def __init__(self):
        import orbax.checkpoint

        self.orbax = orbax.checkpoint

    def save(self, folder, step):
        state = {name: value.numpy() for name, value in model_at(step).state_dict().items()}
        with self.orbax.CheckpointManager(folder, options=self.orbax.CheckpointManagerOptions(max_to_keep=2)) as saves:
            saves.save(step, args=self.orbax.args.StandardSave(state))

    def load(self, path):
        return self.orbax.StandardCheckpointer().restore(path / "default").values()


class DeepSpeed:
    def __init__(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
        model, config = model_at(0), {"train_batch_size": 1, "zero_optimization": {"stage": 1}}
        self.engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[
            0
        ]

    def save(self, folder, step):
        filled(self.engine.module, step)
        self.engine.save_checkpoint(folder, f"global_step{step}")
        rotate(folder / f"global_step{step - 2}")

    def load(self, path):
        assert self.engine.load_checkpoint(path.parent, path.name)[0]
        return torch.load(path / "mp_rank_00_model_states.pt", weights_only=False)["module"].values()


def rotate(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@functools.cache
def writer(name):
    return globals()[name]()


answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
for line in sys.stdin:
    name, path, step = json.loads(line)
    try:
        answer = writer(name).save(Path(path), step) if step else step_of(writer(name).load(Path(path)))
    except Exception as error:
        answer = "".join(traceback.format_exception(error))
    print(json.dumps(answer), file=answers)
