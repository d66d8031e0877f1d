"""`example_input_array` goes through the transfer hook, for the model summary and for exports.

It is what `forward` takes, which need not be a whole batch. So a pattern that matches nothing in it is no typo.
"""

from collections.abc import Callable
from typing import Any

import torch

from batchmove._mover import Mover, move_rules
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    def transfer(original: Callable[..., Any], owner: Any, batch: Any, device: torch.device, index: int) -> Any:
        if is_example(run.module, batch):
            return move_unchecked(run.mover(owner), batch, device)
        return original(owner, batch, device, index)

    def watch() -> None:
        if run.module.example_input_array is not None:
            run.wrap(run, "transfer", transfer)

    run.after_setup(watch)


def is_example(owner: Any, batch: Any) -> bool:
    return batch is getattr(owner, "example_input_array", None)


def move_unchecked(mover: Mover, example: Any, device: torch.device) -> Any:
    moving = move_rules(mover)
    return moving.walk_to(device).run(example, moving.rule)
