"""`IterableLoader`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from batchmove._core import object_state
from batchmove._core.errors import UsageError, quoted, require_choice
from batchmove._core.paths import type_name
from batchmove._epochs.ranks import Placement
from batchmove._epochs.seeding import seed_fields
from batchmove._loaders.base import Loader
from batchmove._loaders.sources import is_iterable
from batchmove._loaders.stream.engine import IterableEngine
from batchmove._loaders.stream.reader import PASS_THE_FUNCTION
from batchmove._pickles import public


@public
class IterableLoader(Loader):
    """Any iterable of batches, or a function that returns one, made picklable, repeatable and resumable.

    No batch is lost, every rank takes the same number of steps, and no two ranks get the same data.

    Args:
        source: It must give the same batches for the same epoch. The loader calls its `set_epoch`, seeds its random
            generators and keeps its `state_dict`, as far as it has those.
        seed: With the epoch, it seeds the source. `None` draws one from torch's generator.
        shard: `True` deals the source's batches out to the ranks in turn, and `False` gives each rank all that its
            source gives. With `None`, the ranks compare their first batches, and deal them out if they are the same.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        uneven: When one rank runs out first, `"pad"` has it repeat batches, `"drop"` stops all, and `"allow"` lets
            each finish alone.

    Raises:
        BatchMoveError: While iterating, if a resume would not be exact, or if it is unclear whether to deal.
    """

    _engine: IterableEngine
    _ENGINE, _SOURCE = IterableEngine, "source"

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        seed: int | None = None,
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        uneven: Literal["drop", "pad", "allow"] = "pad",
    ) -> None:
        if isinstance(source, Iterator) and not object_state.has_attributes(type(source)):
            raise UsageError(f"a {type_name(source)} can be read only once, and cannot be pickled. {PASS_THE_FUNCTION}")
        if not is_iterable(source) and not callable(source):
            raise UsageError(
                f"the source must be an iterable of batches, or a function that returns one, not {quoted(source)}."
            )
        require_choice("uneven", uneven, ("drop", "pad", "allow"))
        placement = Placement(rank, world_size, process_group)
        self._engine = IterableEngine(
            source, placement, None if shard is None else bool(shard), uneven, **seed_fields(seed)
        )
        self.source = source

    def __len__(self) -> int:
        """The number of batches that this rank gets, where that can be known without asking the others."""
        if (length := self._engine.length()) is None:
            raise TypeError(
                "this IterableLoader has no length: it is not known when its source, or another rank's, ends"
            )
        return length

    def __getattr__(self, name: str) -> Any:
        """Lightning's XLA strategy reads `dataset` of every loader."""
        if name != "dataset":
            raise AttributeError(f"an IterableLoader has no attribute {name!r}; what it wraps is its .source")
        return getattr(self.source, "dataset", None)

    def __bool__(self) -> bool:
        return True
