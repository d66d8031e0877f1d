"""`SampledEpochs`: the batches of each epoch, where a user's sampler decides its rows.

Each draw is cut into batches as a dataset of its rows would be. But draws differ, and that makes two problems:

- Under a token budget each needs another number of batches, and a trainer asks for the length only once. So we
  *promise* a number that hardly any draw exceeds, and split each draw's batches until there are so many.
- A resume in mid-epoch must get the same draw again. A state holds its digest, and another is refused.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchmove._core.errors import BatchMoveError, require_int
from batchmove._epochs import plan
from batchmove._epochs.fingerprint import is_digest
from batchmove._epochs.plan import Rows
from batchmove._epochs.positions import Cursor
from batchmove._epochs.ranks import Ranks
from batchmove._epochs.row_epochs import RowEpochs
from batchmove._loaders.dataset.epochs import DatasetEpochs
from batchmove._loaders.dataset.sampling import TRIAL_SEED, Draw, UsersSampler

_MOST_TRIALS, _ROWS_FOR_TRIALS = 8, 2**20
_DEVIATIONS = 5
"""How far above the trials' mean the promise is, in standard deviations."""


class _Promise(NamedTuple):
    rows: int
    """It holds for draws of this size."""
    batches: int


@dataclasses.dataclass
class _DrawnEpoch:
    draw: Draw
    cutter: DatasetEpochs
    """It cuts the places in the draw into batches."""
    is_trial: bool = False
    reader: Cursor | None = None
    """The first pass that read it."""


class SampledEpochs(RowEpochs):
    def __init__(
        self,
        sampler: UsersSampler,
        size: int,
        lengths: Rows | None,
        *,
        batch_size: int | None,
        max_tokens: int | None,
        drop_last: bool,
    ) -> None:
        super().__init__(shuffles=lengths is not None, drop_last=drop_last, has_budget=max_tokens is not None)
        self.size, self._sampler, self._row_lengths = size, sampler, lengths
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._drawn: dict[tuple[int, int], _DrawnEpoch] = {}  # by seed and epoch
        self._present: tuple[int, int] = TRIAL_SEED, 0
        self._awaits_ranks = False
        """Whether the ranks have yet to agree on a seed. Draws until then are trials, which some ranks may not make."""
        self._promise: _Promise | None = None
        self._resumed: tuple[int, str] | None = None
        """The epoch and the digest of a draw that a state was saved in."""

    @property
    def _lengths(self) -> Rows | None:
        return self._row_lengths

    def turn_to(self, seed: int | None, cursor: Cursor) -> None:
        """Have `steps` be about this pass. The seed is `None` if the ranks have yet to agree on one."""
        if self._awaits_ranks and seed is not None:
            self._drawn = {key: drawn for key, drawn in self._drawn.items() if not drawn.is_trial}
            self._last_share = None, [], 0
        self._present, self._awaits_ranks = (TRIAL_SEED if seed is None else seed, cursor.epoch), seed is None
        if cursor.step or cursor.earlier or cursor.finished or seed is None:
            return
        self._resumed, drawn = None, self._drawn.get((seed, cursor.epoch))
        if drawn is not None and drawn.reader not in (None, cursor) and not drawn.reader.running:
            # The same epoch is begun again, and the user may have changed the sampler meanwhile.
            del self._drawn[seed, cursor.epoch]
            self._last_share = None, [], 0

    @contextlib.contextmanager
    def keeping_no_new_draw(self) -> Iterator[None]:
        """For a look at the present epoch, after which the script may still change the sampler."""
        if self._present in self._drawn:
            yield
            return
        before = self._drawn
        try:
            with self._sampler.on_trial():
                yield
        finally:
            self._drawn, self._last_share = before, (None, [], 0)

    def _get(self, seed: int, epoch: int) -> _DrawnEpoch:
        if (seed, epoch) not in self._drawn:
            with self._sampler.on_trial() if self._awaits_ranks else contextlib.nullcontext():
                drawn = self._with_cutter(self._sampler.draw(seed, epoch, self.size))
            drawn.is_trial = self._awaits_ranks
            self._check_is_the_saved_one(drawn.draw, epoch)
            # The one before is kept too, since whoever reads ahead may begin an epoch while the last is still in use.
            self._drawn = dict([*self._drawn.items()][-1:]) | {(seed, epoch): drawn}
        return self._drawn[seed, epoch]

    def _with_cutter(self, draw: Draw) -> _DrawnEpoch:
        lengths = None if self._row_lengths is None else self._row_lengths[draw.rows]
        return _DrawnEpoch(draw, self._cutter(len(draw.rows), lengths))

    def _cutter(self, size: int, lengths: Rows | None) -> DatasetEpochs:
        limits = {"batch_size": self._batch_size, "max_tokens": self._max_tokens}
        return DatasetEpochs(size, lengths, shuffle=lengths is not None, drop_last=self._drop_last, **limits)

    def rows_in(self, seed: int, epoch: int) -> Rows:
        """Of a long draw, rows from all over it."""
        rows = self._get(seed, epoch).draw.rows
        return np.unique(rows[:: len(rows) // 2**16 + 1])

    def _epoch(self, seed: int, epoch: int, world_size: int) -> list[Rows]:
        drawn = self._get(seed, epoch)
        if self._sampler.gives_batches:
            return drawn.draw.batches()
        if self._row_lengths is None:
            assert self._batch_size is not None
            return plan.make_batches(drawn.draw.rows, self._batch_size, None, None)[: drawn.cutter.fewest_batches]
        count = self._steps_in(seed, epoch, world_size) * world_size
        return [drawn.draw.rows[places] for places in drawn.cutter.batches(plan.generator(seed, epoch, 0), count)]

    def open(self, seed: int, cursor: Cursor, ranks: Ranks) -> list[Rows]:
        drawn = self._get(seed, cursor.epoch)
        drawn.reader = drawn.reader or cursor
        return super().open(seed, cursor, ranks)

    # The number of steps.

    def steps(self, world_size: int) -> int:
        """The sampler is drawn as late as can be, since hooks may change it until the epoch begins."""
        seed, epoch = self._present
        stated = self._stated_length(seed, epoch)
        if stated is None:
            return self._steps_in(seed, epoch, world_size)
        if self._sampler.gives_batches:
            return self._steps(stated, world_size)
        if not self._has_budget:
            return self._cutter(stated, None).steps(world_size)
        promised = self._promised(stated)
        return self._steps_in(seed, epoch, world_size) if promised is None else self._steps(promised, world_size)

    def _stated_length(self, seed: int, epoch: int) -> int | None:
        """`None` where the draw is to be counted. After a pass, a script may change the sampler for the next."""
        drawn = self._drawn.get((seed, epoch))
        if drawn is None:
            return self._sampler.length(seed, epoch)
        if drawn.reader is None or drawn.reader.running:
            return None
        with self._sampler.on_trial():
            stated = self._sampler.length(seed, epoch)
        return None if stated == drawn.draw.stated_length else stated

    def _steps_in(self, seed: int, epoch: int, world_size: int) -> int:
        drawn = self._get(seed, epoch)
        if drawn.draw.sizes is not None:
            return self._steps(len(drawn.draw.sizes), world_size)
        promised = self._promised(drawn.cutter.size) if self._has_budget else None
        if promised is None:
            return drawn.cutter.steps(world_size)
        return self._steps(max(promised, drawn.cutter.fewest_batches), world_size)

    def _promised(self, rows: int) -> int | None:
        if self._promise is None:
            self._promise = self._make_promise()
        return self._promise.batches if rows == self._promise.rows else None

    def _make_promise(self) -> _Promise:
        assert self._row_lengths is not None and self._max_tokens is not None
        trials: list[DatasetEpochs] = []
        lengths: list[Rows] = []
        with self._sampler.on_trial():
            while len(trials) < 2 or (len(trials) < _MOST_TRIALS and sum(map(len, lengths)) < _ROWS_FOR_TRIALS):
                draw = self._sampler.draw(TRIAL_SEED, len(trials), self.size)  # alike on every rank
                trials.append(self._with_cutter(draw).cutter)
                lengths.append(np.sort(self._row_lengths[draw.rows]))
        rows, usual = len(lengths[0]), trials[0].steps(1)
        if any(len(other) != rows for other in lengths):
            return _Promise(-1, 0)  # its epochs differ in length with a DataLoader too
        if all(np.array_equal(other, lengths[0]) for other in lengths):
            return _Promise(rows, usual)
        # Each row takes a share of a batch. The number of batches varies as the sum of those shares does.
        shares = np.clip(np.concatenate(lengths) / self._max_tokens, 1 / (self._batch_size or rows), 1)
        deviation = float(shares.std()) * math.sqrt(rows * (1 + 1 / len(trials)))
        mean = sum(trial.fewest_batches for trial in trials) / len(trials)
        return _Promise(rows, min(rows, max(usual, math.ceil(mean + _DEVIATIONS * deviation) + 1)))

    # Storing.

    def digest(self, seed: int, epoch: int) -> str:
        return self._get(seed, epoch).draw.digest

    def state(self, seed: int, cursor: Cursor) -> dict[str, Any]:
        """Between epochs there is no digest: the sampler may then be changed, as in any run."""
        promise = None if self._promise is None else list(self._promise)
        return {"promise": promise, "digest": self.digest(seed, cursor.epoch) if cursor.is_in_mid_epoch else None}

    def load(self, state: Mapping[str, Any], cursor: Cursor) -> None:
        """Call it before the first draw."""
        if cursor.is_in_mid_epoch:
            if not is_digest(state["digest"]):
                raise ValueError("it is from within an epoch, but has no digest of the draw")
            self._resumed = cursor.epoch, state["digest"]
        if state["promise"] is not None:
            rows, batches = state["promise"]
            self._promise = _Promise(require_int("rows", rows, -1), require_int("batches", batches, 0))
            if self._promise.batches > max(0, rows):
                raise ValueError(f"it promises {batches} batches of {rows} rows")

    def _check_is_the_saved_one(self, draw: Draw, epoch: int) -> None:
        if self._resumed is not None and epoch == self._resumed[0] and draw.digest != self._resumed[1]:
            raise BatchMoveError(
                f"cannot resume epoch {epoch}: the {self._sampler.argument} gives another draw than when the state was "
                "saved, so samples would be lost and repeated. Restore what it depends on, such as its weights, before "
                "the state is loaded. If it shuffles a list in place, have it shuffle a copy. If it counts its own "
                "passes, give it a set_epoch. Or resume from an epoch's end."
            )
