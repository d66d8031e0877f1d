"""`DatasetLoader`: planned epochs for any map-style dataset, loaded by torch's DataLoader."""

from batchmove._loaders.dataset.loader import DatasetLoader

__all__ = ["DatasetLoader"]
