"""torch's data-parallel wrappers, for any batch type."""

from batchmove._parallel.data_parallel import DataParallel
from batchmove._parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]
