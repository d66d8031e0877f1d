"""The integration with the Hugging Face Trainer. Unlike the rest of the package, it imports transformers."""

from batchmove.transformers._mixin import BatchMoveTrainerMixin

__all__ = ["BatchMoveTrainerMixin"]
