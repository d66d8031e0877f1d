"""What we know of other libraries. To add one, write a file that defines an `INTEGRATION`, and list it here.

Classes are matched by name, so none of these files imports its library.
"""

from batchmove import _torchtext
from batchmove._core.integration import Integration
from batchmove._handlers.dispatch import Registrations, make_routes
from batchmove._integrations import (
    dgl,
    distributions,
    huggingface,
    pyg,
    pytree,
    tables,
    tensordict,
    torch_types,
    torchrec,
)

_MODULES = (dgl, distributions, huggingface, pyg, pytree, tables, tensordict, torch_types, torchrec, _torchtext)
_TRAINERS = ("lightning.pytorch.trainer.trainer.Trainer", "pytorch_lightning.trainer.trainer.Trainer")
"""A batch may point at Lightning's Trainer, which is no part of it."""

INTEGRATIONS: list[Integration] = [*(module.INTEGRATION for module in _MODULES), Integration(shared=_TRAINERS)]

BUILT_IN_ROUTES = make_routes(Registrations(), INTEGRATIONS).opening
"""For opening a batch whatever the user has registered."""
