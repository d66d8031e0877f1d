"""Workers that are not forked from the loop's process get their collate function through a pickle."""

import torch
from torch.utils.data import DataLoader, default_collate

import batchmove as bm

SETTINGS = {"offset": 0}


class Images:
    def __len__(self):
        return 13

    def __getitem__(self, row):
        class Unnamed(ValueError):
            pass

        if row == 12:
            raise Unnamed("bad header")
        return torch.full((200_000,), float(row))


def set_offset(worker):
    SETTINGS["offset"] = 100


def with_offset(samples):
    """A copy of this function would have settings of its own."""
    return default_collate(samples) + SETTINGS["offset"]


def check(context, collate):
    options = {"multiprocessing_context": context, "worker_init_fn": set_offset, "timeout": 120}
    batches = iter(DataLoader(Images(), num_workers=1, collate_fn=bm.PackedCollate(collate), **options))
    first = next(batches)
    assert [next(batches).unique().item() for _ in range(11)] == list(range(101, 112))
    assert first.unique().item() == 100 and not first.is_shared()  # it is in a block, and not in torch's own memory
    try:
        next(batches)
    except ValueError as error:
        assert "bad header" in str(error)
    else:
        raise AssertionError("the error was lost")


if __name__ == "__main__":
    check("spawn", lambda samples: default_collate(samples).add_(100))
    check("forkserver", with_offset)
    print("all arrived")
