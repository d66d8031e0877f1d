"""All that is particular to legacy torchtext. Classes are matched by name, so nothing here imports it.

`batch.py` and `objects.py` are an integration like those in `_integrations`, and `loader/` holds `TorchtextLoader`.
"""

from batchmove._core.integration import Integration
from batchmove._torchtext.batch import Batch
from batchmove._torchtext.objects import PICKLING, torchtext_kind

INTEGRATION = Integration(
    handlers={
        "torchtext.data.batch.Batch": lambda cls: Batch(),
        "torchtext.legacy.data.batch.Batch": lambda cls: Batch(),
    },
    shared=[lambda cls: bool(torchtext_kind(cls) & {"RawField", "Vocab", "Vectors", "Iterator"})],
    pickling=PICKLING,
)
