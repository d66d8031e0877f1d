"""What we know of other libraries. To add one, write a file that defines an `INTEGRATION`, and list it here.

Classes are matched by name, so none of these files imports its library.
"""

from batchmove._handlers.dispatch import Registrations, make_routes
from batchmove._integrations import (
    block_mask,
    dgl,
    distributions,
    dtensor,
    huggingface,
    lightning,
    packed_sequence,
    pyg,
    pytree,
    tables,
    tensordict,
    torchrec,
    torchtext,
)

INTEGRATIONS = (
    block_mask.INTEGRATION,
    dgl.INTEGRATION,
    distributions.INTEGRATION,
    dtensor.INTEGRATION,
    huggingface.INTEGRATION,
    lightning.INTEGRATION,
    packed_sequence.INTEGRATION,
    pyg.INTEGRATION,
    pytree.INTEGRATION,
    tables.INTEGRATION,
    tensordict.INTEGRATION,
    torchrec.INTEGRATION,
    torchtext.INTEGRATION,
)

BUILT_IN_ROUTES = make_routes(Registrations(), INTEGRATIONS).opening
"""For opening a batch whatever the user has registered."""
