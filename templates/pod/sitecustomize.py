"""Every Python process of the job loads this at its start. It must be quick, and must never fail.

It has the process write its main thread's stack to a file on SIGURG. That needs no privilege, works while C code holds
the GIL, and uses a signal that does nothing by default. It also loads a hook when its framework is imported.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 - pathlib would slow every start.
PACKAGES = "/tao/work/packages"
# The module after whose import a hook is installed.
HOOKS = {"torch.distributed.elastic.multiprocessing.api": "hook_launchers"}
if os.environ.get("TAO_RUN_FRAMEWORK") == "jax":
    HOOKS["jax.distributed"] = "hook_jax"
if os.environ.get("TAO_RUN_FRAMEWORK") == "tensorflow":
    for part in (
        "collective_all_reduce_strategy",
        "failure_handling.failure_handling",
        "failure_handling.preemption_watcher",
    ):
        HOOKS["tensorflow.python.distribute." + part] = "hook_tensorflow"
if os.environ.get("TAO_RUN_HOOKS"):
    HOOKS["transformers.trainer"] = "hook_trainer"
    HOOKS["lightning.pytorch.trainer.trainer"] = HOOKS["pytorch_lightning.trainer.trainer"] = "hook_lightning"


def answer_with_stacks():
    import faulthandler

    # As in `signal`, which takes long to import.
    sigurg, stacks = 23, os.open(HERE + "/stacks", os.O_WRONLY | os.O_APPEND)
    faulthandler.register(sigurg, stacks, all_threads=False)


def load(hook):
    return __import__("tao_hooks." + hook, fromlist=[hook])


class HookInstaller:
    def find_spec(self, name, path=None, target=None):
        if name not in HOOKS:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # Other loaders are shared between modules.
        if spec and getattr(spec.loader, "name", None) == name:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.install(module))[0]
        return spec

    def install(self, module):
        try:
            load(HOOKS[module.__name__]).install(module)
        except Exception as error:
            load("hook_reports").step_aside(module.__name__.partition(".")[0], error)


def prepare_hooks():
    package = sys.modules["tao_hooks"] = type(sys)("tao_hooks")
    package.__path__ = ["/tao/config", "/tao/config/hooks.zip"]
    sys.meta_path.insert(0, HookInstaller())
    if "accelerate" in " ".join(getattr(sys, "orig_argv", sys.argv)[:4]):
        load("hook_launchers").complete_accelerate_launch()


def watch_for_a_crash():
    if "TAO_RUN_COPY" in os.environ:  # The command is a script.
        os.close(os.open(HERE + "/watched", os.O_WRONLY | os.O_CREAT))
        if "python" not in os.readlink("/proc/" + str(os.getppid()) + "/exe"):  # noqa: PTH115
            load("hook_crashes").watch()


def read_requirements_paths():
    """Some packages bring a .pth file, which Python reads only in its own folders."""
    if PACKAGES in sys.path:
        import site

        site.addsitedir(PACKAGES)


def load_the_images_own():
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


for step in (answer_with_stacks, prepare_hooks, watch_for_a_crash, read_requirements_paths):
    try:  # noqa: SIM105
        step()
    except Exception:  # Python 2, or a scratch space that is full.
        pass
load_the_images_own()
