"""Stop and resume the accelerate recipe of docs/frameworks.md, as it stands on the page."""

import contextlib
import re

import torch

from tests.helpers import ROOT


class Stop(Exception):
    pass


def run(folder, seed, stop_after=None):
    """The names that the recipe leaves, or `None` if it was stopped."""
    page = (ROOT / "docs/frameworks.md").read_text()
    shared, recipe = (
        re.search(r"```python\n(.*?)```", text, re.DOTALL)[1] for text in page.split("with our loaders\n")
    )
    exec(shared, names := {"__name__": __name__})
    move, steps = names["mover"], []

    def mover(batch, device):
        if len(steps) == stop_after:
            raise Stop
        steps.append(batch)
        return move(batch, device)

    names["mover"] = mover
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    with contextlib.chdir(folder), contextlib.suppress(Stop):
        exec(recipe, names)
        return names
    names["accelerator"].wait_for_everyone()
    return None


def assert_resumes_and_collects(folder):
    whole = run(folder / "whole", 0)
    weight = next(whole["model"].parameters())
    assert torch.equal(whole["vectors"], weight[[len(text) - 1 for text in whole["texts"]]])
    steps = len(whole["train"])
    for stop in (2, 3, steps, steps + 3):
        assert run(folder / str(stop), 0, stop) is None
        assert torch.equal(next(run(folder / str(stop), 1)["model"].parameters()), weight), stop
