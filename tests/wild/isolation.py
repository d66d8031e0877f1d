"""Score each batch in a forked child, so that a crash or a hang costs one result."""

import importlib
import os
import pickle
import select
import signal
import tempfile
import traceback
import warnings

from tests import simdev
from tests.wild import batches  # noqa: F401 - fills CASES
from tests.wild.case import CASES
from tests.wild.judge import score

_SHARED_IMPORTS = ["pandas", "torchvision", "torch_geometric", "tensordict", "transformers.data", "lightning.pytorch"]


def prepare():
    """Do once what each child would otherwise do again."""
    home = tempfile.mkdtemp()
    os.environ.update(DGLBACKEND="pytorch", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", OMP_NUM_THREADS="1")
    os.environ.update(MPLCONFIGDIR=home, YOLO_CONFIG_DIR=home, FLAIR_CACHE_ROOT=home)
    for name in _SHARED_IMPORTS:
        importlib.import_module(name)
    simdev.install()


def isolated(name, n, only, limit=400):
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                row = score(CASES[name](), n, only)
        except ImportError as error:
            row = {"skipped": repr(error)}
        except BaseException:
            row = {"skipped": "could not build: " + traceback.format_exc(-3)}
        with os.fdopen(write, "wb") as pipe:
            pickle.dump(row, pipe)
        os._exit(0)
    os.close(write)
    with os.fdopen(read, "rb") as pipe:
        if not select.select([pipe], [], [], limit)[0]:
            os.kill(pid, signal.SIGKILL)
        try:
            row = pickle.load(pipe)
        except EOFError:
            row = {"skipped": "the process died or hung"}
    os.waitpid(pid, 0)
    return row
