"""Python loads this as sitecustomize. It has the process write its main thread's stack to a file on SIGURG.

That needs no privilege, works while C code holds the GIL, and uses a signal that does nothing by default.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 - pathlib would slow every start.


def register():
    import faulthandler

    # As in `signal`, which takes long to import.
    sigurg, stacks = 23, os.open(HERE + "/stacks", os.O_WRONLY | os.O_APPEND)
    faulthandler.register(sigurg, stacks, all_threads=False)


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


try:  # noqa: SIM105
    register()
except Exception:  # Python 2, or a scratch space that is full.
    pass
load_the_images_own()
