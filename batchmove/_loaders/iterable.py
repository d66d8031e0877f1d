"""`IterableLoader`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from batchmove._core import object_state
from batchmove._core.errors import UsageError, require_choice
from batchmove._core.paths import type_name
from batchmove._loaders.base import Loader
from batchmove._loaders.iterable_engine import IterableEngine
from batchmove._loaders.ranks import Placement
from batchmove._loaders.seeding import global_seed
from batchmove._loaders.source_reader import PASS_THE_FUNCTION
from batchmove._loaders.sources import is_iterable
from batchmove._pickles import public


@public
class IterableLoader(Loader):
    """Any iterable of batches, or a function that returns one, made picklable, repeatable and resumable.

    Args:
        source: It must give the same batches for the same epoch, if resuming and sharding are to be exact.
            Its own random generators are seeded for that, and its own `state_dict` is used if it has one.
        shard: Deal the source's batches out to the ranks in turn. Leave it off if the source shards itself.
        rank, world_size, process_group: By default, those of `torch.distributed` when iteration starts.
        uneven: When one rank runs out first, `"drop"` stops all and warns, `"pad"` repeats batches, and
            `"allow"` lets each finish, which is for evaluation.
    """

    _engine: IterableEngine
    _ENGINE, _SOURCE = IterableEngine, "source"

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        shard: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        uneven: Literal["drop", "pad", "allow"] = "pad",
    ) -> None:
        if isinstance(source, Iterator) and not object_state.has_attributes(type(source)):
            raise UsageError(f"a {type_name(source)} can be read only once, and cannot be pickled. {PASS_THE_FUNCTION}")
        if not is_iterable(source) and not callable(source):
            raise UsageError(
                f"the source must be an iterable of batches, or a function that returns one, not {source!r:.80}."
            )
        require_choice("uneven", uneven, ("drop", "pad", "allow"))
        placement = Placement(rank, world_size, process_group)
        self._engine = IterableEngine(source, placement, shard, uneven, seed=global_seed() or 0)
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
