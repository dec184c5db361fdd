"""Small files in the layouts of the real libraries. tests/trainers checks the rule against those themselves."""

import io
import json
import os
import time
import zipfile


def _zipped():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "weights" * 100)
    return packed.getvalue()


ZIP = _zipped()


def safetensors(header_bytes=96):
    header = json.dumps({"w": {"dtype": "U8", "shape": [2000], "data_offsets": [0, 2000]}}).ljust(header_bytes)
    return header_bytes.to_bytes(8, "little") + header.encode() + bytes(2000)


def trainer(step, without="", **state):
    files = {"model.safetensors": safetensors(), "training_args.bin": ZIP, "optimizer.pt": ZIP}
    files["trainer_state.json"] = json.dumps({"global_step": step, **state}, indent=2)
    return {f"checkpoint-{step}/{name}": content for name, content in files.items() if name != without}


def dcp(folder):
    return {f"{folder}/__0_0.distcp": ZIP, f"{folder}/.metadata": "marker"}


def write(root, files, ago=1000):
    """A second apart, in their order, from `ago` seconds ago. A name that ends in a slash is a folder."""
    for number, (name, content) in enumerate(files.items()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir()
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(path, (int(time.time()) - ago + number,) * 2)
