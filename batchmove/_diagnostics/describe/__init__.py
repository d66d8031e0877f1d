"""`describe`: a batch as a readable tree. It reads no tensor's values, so it never waits for a device."""

from typing import Any, Unpack

from batchmove._diagnostics.describe.text import render
from batchmove._diagnostics.describe.tree import Tree
from batchmove._mover import PLAIN, Mover, Options, engine_of, mover_for
from batchmove._pickles import lasting, public


@lasting("Description")
class Description(str):
    """Text that shows as itself in a REPL."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@public
def describe(batch: Any, **options: Unpack[Options]) -> str:
    """A tree of the batch: each part's path, type, shape, dtype, device, size and handler, and what stays.

    >>> import torch
    >>> describe({"x": torch.ones(4, 8), "lengths": torch.ones(4).long()}, keep=["lengths"])
    batch      dict     2 items  handler: dict
      x        Tensor   [4, 8] float32 cpu  128 B
      lengths  Tensor   [4] int64 cpu  32 B  stays: a keep rule
    2 tensors: 160 B on cpu
    """
    engine = engine_of(mover_for(options) if options else PLAIN)
    return Description(render(Tree(batch, engine.routes, engine.moving.rule, shows_content=True)))


def describe_without_content(batch: Any, mover: Mover) -> str:
    """For a note on an exception: no value, no error's message, and no key that may be data."""
    engine = engine_of(mover)
    return render(Tree(batch, engine.routes, engine.moving.rule, shows_content=False))
