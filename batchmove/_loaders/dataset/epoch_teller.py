"""`EpochTeller`: call a dataset's own `set_epoch`, so that every copy of the dataset ends up the same.

Each rank has a copy, and so has each persistent worker. If `set_epoch` is `random.shuffle(self.items)`, then row 3 is
the same sample in all of them only if all have been told the same epochs, once each, under the same seeds.
"""

import weakref
from typing import Any, NamedTuple

from batchmove._epochs import plan
from batchmove._epochs.seeding import host_seeded
from batchmove._loaders.sources import datasets_with_epochs

_TELLING = 21
"""A random stream."""
_RECENT = 8
"""How many epochs a worker can catch up on. It misses one only if that has no batch for it."""

_LAST_TELLERS: "weakref.WeakValueDictionary[int, EpochTeller]" = weakref.WeakValueDictionary()
"""By the id of a dataset. The loaders of two `Subset`s of it may be in different epochs."""


class NewEpoch(NamedTuple):
    serial: int
    """How many the teller has told, with this one."""
    number: int
    seed: int
    """The loader's."""


class EpochTeller:
    """One for each loader. A worker gets a copy of it along with the dataset."""

    _calls_by_all = 0

    def __init__(self) -> None:
        self.recent = [NewEpoch(0, -1, 0)]
        self._has_served_a_pass = False
        self._calls_seen = 0

    def tell(self, dataset: Any, number: int, seed: int) -> None:
        """It does nothing if that is the epoch that it told last."""
        if (number, seed) != self._last_told():
            self._tell_anew(dataset, number, seed)

    def begin_pass(self, dataset: Any, number: int, seed: int) -> None:
        """A pass that repeats an epoch tells it again, since the script may have told the dataset another."""
        if self._has_served_a_pass:
            self._tell_anew(dataset, number, seed)
        self.tell(dataset, number, seed)
        self._has_served_a_pass = True

    def _last_told(self) -> tuple[int, int]:
        return self.recent[-1].number, self.recent[-1].seed

    def _tell_anew(self, dataset: Any, number: int, seed: int) -> None:
        self.catch_up(dataset, [NewEpoch(self.recent[-1].serial + 1, number, seed)])
        self._has_served_a_pass = False

    def catch_up(self, dataset: Any, epochs: list[NewEpoch]) -> None:
        """Tell those that this copy has yet to."""
        for epoch in epochs:
            if epoch.serial > self.recent[-1].serial:
                self._call(datasets_with_epochs(dataset), epoch)
                self.recent = [*self.recent[-_RECENT:], epoch]

    def remind(self, dataset: Any) -> None:
        """Tell the last epoch again, where another loader has since told another."""
        if self._calls_seen == EpochTeller._calls_by_all:
            return
        for listener in datasets_with_epochs(dataset):
            teller = _LAST_TELLERS.get(id(listener))
            if teller is None or teller._last_told() != self._last_told():
                self._call([listener], self.recent[-1])
        self._calls_seen = EpochTeller._calls_by_all

    def _call(self, listeners: list[Any], epoch: NewEpoch) -> None:
        for listener in listeners:
            with host_seeded(plan.derived_seed(epoch.seed, epoch.number, _TELLING)):
                listener.set_epoch(epoch.number)
            _LAST_TELLERS[id(listener)] = self
            EpochTeller._calls_by_all += 1
