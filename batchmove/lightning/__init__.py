"""The Lightning integration. It works with both Lightning packages, and imports neither."""

from batchmove.lightning._mixin import BatchMoveMixin

__all__ = ["BatchMoveMixin"]
