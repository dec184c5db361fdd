"""Calls the function that call.json, beside this file, describes. It must run on any Python that an image has."""

import asyncio
import inspect
import json
import linecache
import os
import sys
import traceback
import types
from pathlib import Path

HERE = Path(__file__).parent
MAX_RETURNED_BYTES = 1 << 20
POSTPONED_ANNOTATIONS = __import__("__future__").annotations.compiler_flag


def define(call):
    """Each piece keeps its file, line and column, so that a traceback shows the user's own."""
    module = sys.modules["tao_function"] = types.ModuleType("tao_function")
    lines = {}
    for piece in call["pieces"]:
        lines.update(enumerate(piece["lines"], piece["first"]))
    shown = [lines.get(number, "\n") for number in range(1, max(lines) + 1)]
    linecache.cache[call["file"]] = (0, None, shown, call["file"])
    exec(compile(call["preamble"], "<what the function uses from its file>", "exec"), vars(module))
    for piece in call["pieces"]:
        opening = "if 1:\n" if piece["lines"][0][0].isspace() else ""
        text = "\n" * (piece["first"] - 1 - bool(opening)) + opening + "".join(piece["lines"])
        exec(compile(text, call["file"], "exec", POSTPONED_ANNOTATIONS), vars(module))
    return getattr(module, call["name"])


def plain(value):
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's.
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError("The function's return value holds a " + type(value).__name__ + ", which is not JSON.")


def hand_back(value):
    text = json.dumps(value, default=plain) + "\n"
    if len(text) > MAX_RETURNED_BYTES:
        raise ValueError(
            "The function's return value has over 1 MiB. Save it in TAO_RESULTS_ROOT, and return its path."
        )
    for path in (HERE / "returned.json", Path("/tao/work/returned")):
        path.write_text(text)


def main():
    call = json.loads((HERE / "call.json").read_text())
    sys.path[0] = str(Path.cwd())  # Where the job's code is.
    try:
        function = define(call)
        if __name__ == "__main__":  # Else this is a worker that multiprocessing has spawned.
            is_first = os.environ.get("NODE_RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
            value = function(*call["args"], **call["kwargs"])
            value = asyncio.run(value) if inspect.iscoroutine(value) else value
            if is_first:
                hand_back(value)
    except Exception as error:
        frames = error.__traceback__
        while frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


main()
