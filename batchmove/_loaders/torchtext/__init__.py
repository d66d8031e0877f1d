"""`TorchtextLoader`, and what it needs to build torchtext's batches itself."""

from batchmove._loaders.torchtext.loader import TorchtextLoader

__all__ = ["TorchtextLoader"]
