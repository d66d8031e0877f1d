"""A batch may point at Lightning's Trainer, which is no part of it."""

from batchmove._core.integration import Integration

INTEGRATION = Integration(
    shared=["lightning.pytorch.trainer.trainer.Trainer", "pytorch_lightning.trainer.trainer.Trainer"]
)
