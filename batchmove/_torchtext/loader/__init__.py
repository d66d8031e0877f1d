"""`TorchtextLoader`, and what it needs to build torchtext's batches itself."""

from batchmove._torchtext.loader.loader import TorchtextLoader

__all__ = ["TorchtextLoader"]
