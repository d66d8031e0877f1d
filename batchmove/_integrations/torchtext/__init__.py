"""Legacy torchtext: its batches, and the objects that they point at."""

from batchmove._core.integration import Integration
from batchmove._integrations.torchtext.batch import Batch
from batchmove._integrations.torchtext.classes import torchtext_kind
from batchmove._integrations.torchtext.pickling import PICKLING

INTEGRATION = Integration(
    handlers={
        "torchtext.data.batch.Batch": lambda cls: Batch(),
        "torchtext.legacy.data.batch.Batch": lambda cls: Batch(),
    },
    shared=[lambda cls: bool(torchtext_kind(cls) & {"RawField", "Vocab", "Vectors", "Iterator"})],
    pickling=PICKLING,
)
