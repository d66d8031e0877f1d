"""Go to each limit of docs/limits.md and past it, with little memory and processor time, and note each outcome."""

import itertools
import json
import pathlib
import resource
import sys

import torch

import batchmove as bm

torch.set_num_threads(1)
folder = pathlib.Path(sys.argv[1])


def nested(levels):
    batch = torch.ones(2)
    for _ in range(levels):
        batch = {"left": batch, "right": batch}  # so there are 2**levels paths
    return batch


def state_from(ranks):
    state = bm.DatasetLoader(range(4), 2).state_dict()
    return state | {"position": state["position"] | {"world_size": ranks}}


def first(loader):
    return next(iter(loader))


CALLS = {
    "256 levels": lambda: bm.move(nested(256), "cpu", dtype=torch.float16),
    "257 levels": lambda: bm.move(nested(257), "cpu"),
    "9,999 levels": lambda: bm.split(nested(9999), 2),
    "a step of 4,096": lambda: bm.Mover(keep=["9" * 4096]),
    "a step of 4,097": lambda: bm.Mover(keep=["9" * 4097]),
    "5,000 patterns": lambda: bm.move(
        {n: {f"k{n}": torch.ones(1)} for n in range(5000)}, "cpu", keep=[f"**.k{n}" for n in range(5000)]
    ),
    "2**16 ranks": lambda: first(bm.DatasetLoader(range(4), 2, rank=0, world_size=2**16)),
    "more ranks": lambda: bm.DatasetLoader(range(4), 2, rank=0, world_size=2**20 + 1),
    "more ranks for a stream": lambda: bm.IterableLoader(range(4), shard=True, rank=0, world_size=10**30),
    "more ranks in a state": lambda: bm.DatasetLoader(range(4), 2).load_state_dict(state_from(10**30)),
    "a length of 2**40": lambda: first(bm.DatasetLoader(range(2), 2, lengths=[2**40, 1])),
    "a depth of 1,024": lambda: first(bm.Prefetcher(itertools.repeat(1), "cpu", depth=1024)),
    "a depth of 10**9": lambda: first(bm.Prefetcher(itertools.repeat(1), "cpu", depth=10**9)),
    "a file that fits": lambda: bm.load_batch(folder / "40 MiB.pt"),
    "a file that does not fit": lambda: bm.load_batch(folder / "160 MiB.pt"),
    "a compressed file": lambda: bm.load_batch(folder / "compressed.pt"),
}


def outcome(call):
    try:
        call()
    except bm.BatchMoveError as error:
        return str(error)
    return "works"


bm.load_batch(folder / "small.pt")  # imports all that is needed
in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (100 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
said = {name: outcome(call) for name, call in CALLS.items()}
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
said["no room for the copy"] = outcome(CALLS["a file that fits"])
(folder / "said.json").write_text(json.dumps(said))
