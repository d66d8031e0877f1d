"""Run a script on drycuda, in processes of its own."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests import drycuda
from tests.helpers import by_rank, finish, free_port, start

_WITH_COMPUTE = (
    "import runpy, sys, tests.drycuda.compute; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)


def run(script, *arguments, processes=1, compute=True, timeout=240, code=0, **environment):
    """Run `script` once for each rank, and return a list of what each printed.

    Several processes get the variables that torchrun sets, on loopback; Lightning then starts no ranks of its own.
    With `compute`, every operator gives right values. A script that spawns must import `tests.drycuda.compute`
    itself, so that its children do too. If a rank runs out of time or does not exit with `code`, all are ended.
    """
    command = ["-c", _WITH_COMPUTE, script, *arguments] if compute else [script, *arguments]
    started = [start(*command, **drycuda.environment() | ranks | environment) for ranks in _rank_variables(processes)]
    with ThreadPoolExecutor(processes) as pool:  # all are read at once, since a full pipe would stop a rank
        outputs = [pool.submit(finish, process, code, timeout) for process in started]
        try:
            for output in as_completed(outputs):
                output.result()
        finally:
            _end(started)
    return [output.result() for output in outputs]


def reports_of(script, directory, **environment):
    """Run the module `script` on its `RANKS` ranks, and return the report that each wrote to `directory`."""
    run(script.__file__, directory, processes=script.RANKS, **environment)
    reports = by_rank(directory)
    assert len(reports) == script.RANKS
    return reports


def _rank_variables(processes):
    if processes == 1:
        return [{}]
    common = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _end(started):
    for process in started:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
