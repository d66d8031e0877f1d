"""What is in tests/fixtures/d80be9e, and the script that stored it with that release.

    torchrun --nproc-per-node 2 -m tests.stored.on_two_ranks DIRECTORY

Every loader has that release's defaults, unless it names another. The pickles name this file's classes and
functions, so those keep their names.
"""

import json
import os
import pickle
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset

import batchmove as bm
from tests.helpers import Frozen, bucket, t
from tests.loaders.resumable import Counting, Seekable, identify
from tests.stored import objects

STEPS = 2
"""Each state is from after this many batches of the second epoch."""


def own_file(rank):
    return lambda: (torch.tensor([10 * rank + step]) for step in range(3 + 2 * rank))


class OwnSeekable(Seekable):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return (batch + 10 * self.rank for batch in super().__iter__())


def shuffled():
    random.shuffle(rows := list(range(12)))
    return torch.tensor(rows).split(2)


def stateful(rank):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(24), 2, sampler=DistributedSampler(range(24), 2, rank))


ON_TWO_RANKS = {
    "dataset": lambda rank: bm.DatasetLoader(range(23), 2, shuffle=True),
    "subset": lambda rank: bm.DatasetLoader(Subset(range(40), range(39, 16, -1)), 2, shuffle=True),
    "budget": lambda rank: bm.DatasetLoader(range(40), max_tokens=30, lengths=lambda row: 1 + row % 9, shuffle=True),
    "torchtext": lambda rank: bm.TorchtextLoader(bucket(objects.dataset(), 2)),
    "a file each": lambda rank: bm.IterableLoader(own_file(rank)),
    "a stream with a state each": lambda rank: bm.IterableLoader(OwnSeekable(rank)),
    "a shuffled DataLoader each": lambda rank: bm.IterableLoader(DataLoader(range(rank, 24, 2), 2, shuffle=True)),
    "DistributedSampler": lambda rank: bm.IterableLoader(
        DataLoader(range(24), 2, sampler=DistributedSampler(range(24)))
    ),
    "StatefulDataLoader": lambda rank: bm.IterableLoader(stateful(rank)),
    "dealt DataLoader": lambda rank: bm.IterableLoader(DataLoader(range(26), 2, shuffle=True), shard=True),
    "dealt function": lambda rank: bm.IterableLoader(shuffled, shard=True),
    "dealt stream": lambda rank: bm.IterableLoader(Counting(), shard=True),
    "nested": lambda rank: bm.IterableLoader(bm.DatasetLoader(range(23), 2, shuffle=True)),
    "the same DataLoader": lambda rank: bm.IterableLoader(DataLoader(range(16), 2)),
}
CHECKPOINTS = ["dataset", "a file each", "dealt DataLoader"]
CHECKPOINT_STEP = objects.CHECKPOINT_STEP


def dataset_loader():
    return bm.DatasetLoader(range(23), 4, shuffle=True)


def default_stream():
    return bm.IterableLoader(DataLoader(range(12), 2, shuffle=True))


def used_mover():
    mover = bm.Mover(dims={"boxes": bm.Ragged(index="index")}, pad={"x": 0})
    mover.split({"x": t(4), "names": list("abcd"), "boxes": t(5), "index": torch.tensor([0, 0, 1, 2, 3])}, 2)
    return mover


LOADERS = objects.LOADERS | {
    "dataset-loader": dataset_loader,
    "dataset-loader-started": lambda: objects.started(dataset_loader()),
    "dataset-loader-loaded": lambda: objects.loaded(dataset_loader),
    "default-stream": default_stream,
    "default-stream-loaded": lambda: objects.loaded(default_stream),
}
OTHERS = objects.OTHERS | {
    "used-mover": used_mover,
    "ragged": lambda: [bm.Ragged(index="i"), bm.Ragged(lengths=2), bm.Ragged(offsets=("a", "b"))],
    "profile": lambda: bm.profile([[1]], "cpu"),
}


def store_pickles(directory):
    """With what each loader gives in its next two iterations."""
    from batchmove._diagnostics.saved import save_batch

    for name, make in (LOADERS | OTHERS).items():
        (directory / f"{name}.pkl").write_bytes(pickle.dumps(make(), protocol=4))
    loaders = {name: pickle.loads((directory / f"{name}.pkl").read_bytes()) for name in LOADERS}
    batches = {name: [list(map(identify, loader)) for _ in range(2)] for name, loader in loaders.items()}
    (directory / "batches.json").write_text(json.dumps(batches))
    save_batch({"x": t(2, 3), "frozen": Frozen(t(2), "text")}, directory / "batch.pt", {"rank": 0})


def stop_and_go_on(loader):
    list(loader)
    between = loader.state_dict()
    batches = iter(loader)
    used = [identify(next(batches)) for _ in range(STEPS)]
    state = loader.state_dict()
    return {"between": between, "state": state, "used": used, "rest": list(map(identify, batches))}


def store_states(directory, rank):
    states = {name: stop_and_go_on(make(rank)) for name, make in ON_TWO_RANKS.items()}
    for name in CHECKPOINTS:
        saver = objects.SaveInMidEpoch(directory / f"{name.replace(' ', '-')}.ckpt")
        trainer = objects.trainer(strategy="ddp", devices=2, callbacks=[saver])
        trainer.fit(model := objects.Model(), ON_TWO_RANKS[name](rank))
        states[name]["fit"] = model.seen
    torch.save(states, directory / f"rank{rank}.pt")


if __name__ == "__main__":
    from tests.stored import on_two_ranks  # so that the pickles do not name __main__

    warnings.simplefilter("ignore")
    if os.environ["RANK"] == "0":
        on_two_ranks.store_pickles(Path(sys.argv[1]))
    dist.init_process_group("gloo")
    on_two_ranks.store_states(Path(sys.argv[1]), dist.get_rank())
    dist.destroy_process_group()
