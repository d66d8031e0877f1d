"""Notice ranks that read different epochs, or the same one from different places.

It happens when only rank 0 finds the checkpoint, or takes a look at the loader and so uses up an epoch. The ranks
would then repeat and lose samples. A collective cannot check this: a look on one rank would wait for the others.
So each rank writes what it is reading into the ranks' store, where the first to write wins and nobody waits.

Passes are matched by counting, from the last `set_epoch` on, those that get to their second batch, and those that get
to their last. A look at one batch is neither. A longer look on one rank is put right by the next `set_epoch`.
"""

import collections
import contextlib

import torch.distributed as dist

from batchmove._core.errors import BatchMoveError
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._torch_compat import rendezvous_store


class InStep:
    """The check for one loader, which all ranks know by `name`."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self._ranks, self._name = ranks, name
        self._choice: int | None = None
        self._since = "the start"
        self._counts: collections.Counter[str] = collections.Counter()

    def check(self, cursor: Cursor, choice: int, place: str, contents: str) -> None:
        """Call it before the second and before the last batch of a pass.

        Args:
            choice: A number that changes whenever an epoch is chosen.
            place: Where the pass began, in words.
            contents: A digest of whatever else decides the batches.
        """
        if self._choice is not None and choice != self._choice:
            self._since = self._numbered(f"epoch {cursor.epoch}")
        self._choice = choice
        milestones = ["second"] * (cursor.drawn == 1) + ["last"] * (cursor.step + 1 == cursor.steps)
        for milestone in milestones:
            self._compare(self._numbered(f"batchmove/{self._name}/{self._since}/{milestone}"), place, contents)

    def _numbered(self, event: str) -> str:
        self._counts[event] += 1
        return f"{event}/{self._counts[event]}"

    def _compare(self, key: str, place: str, contents: str) -> None:
        first = f"{self._ranks.rank}|{place}|{contents}"
        with contextlib.suppress(dist.DistError):  # the rank that held the store has finished
            first = rendezvous_store().compare_set(key, "", first).decode()
        rank, their_place, their_contents = first.split("|")
        if their_place != place:
            raise out_of_step({self._ranks.rank: place, int(rank): their_place})
        if their_contents != contents:
            raise BatchMoveError(
                f"in {place}, ranks {self._ranks.rank} and {rank} have different data or seeds, so they would repeat "
                "and lose samples. Change the dataset in the same way on every rank, and load a state on all or none. "
                "A sampler must be the same on every rank, and be for the whole dataset."
            )


def out_of_step(places: dict[int, str]) -> BatchMoveError:
    where = ", but ".join(f"rank {rank} reads {place}" for rank, place in sorted(places.items()))
    return BatchMoveError(
        f"{where}, so the ranks would repeat and lose samples. Load the state on every rank, and call set_epoch with "
        "the same number before each epoch. For work on one rank, make another loader with shard=False."
    )
