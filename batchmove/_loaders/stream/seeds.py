"""Seed an `IterableLoader`'s source, so that it shuffles alike after a resume, and on all ranks if it is dealt out.

A source draws from the global generators, or from generators that it holds, such as a DataLoader's `generator`. Both
kinds are seeded anew for each epoch.
"""

import dataclasses
from typing import Any

from torch.utils.data import ChainDataset, DataLoader, IterableDataset

from batchmove._epochs import plan
from batchmove._epochs.seeding import draw_from_each, generators_in, seed_of, set_seed
from batchmove._loaders.sources import samplers_of


@dataclasses.dataclass
class SourceSeeds:
    """The seeds of one rank's source that do not follow from the loader's."""

    of_generators: list[int] = dataclasses.field(default_factory=list)
    """For each generator that the source holds, the seed that it had when we first saw it."""
    of_globals: list[int] = dataclasses.field(default_factory=list)

    def for_own_source(self, seed: int, epoch: int) -> list[int]:
        """Seeds for the global generators, where each rank has a source of its own.

        Such a source may shuffle a common list of files and take its part, or it may draw samples of its own. So its
        seeds are alike on the ranks just where the program's generators are.
        """
        self.of_globals = self.of_globals or draw_from_each()
        return [plan.derived_seed(seed, epoch, own) for own in self.of_globals]

    def first_seeds(self, source: Any) -> list[int]:
        return self.of_generators or list(map(seed_of, _generators_of(source)))

    def reseed(self, source: Any, epoch: int, common: int | None) -> None:
        """Seed the source's generators. With `common`, ranks that have not compared their seeds all start from that."""
        generators = _generators_of(source)
        if len(generators) != len(self.of_generators):
            own = list(map(seed_of, generators))
            self.of_generators = own if common is None else [common % 2**62 + number for number in range(len(own))]
        for generator, seed in zip(generators, self.of_generators, strict=True):
            set_seed(generator, plan.derived_seed(seed, epoch) if epoch else seed)


def _generators_of(source: Any) -> list[Any]:
    """Those that may decide the order. A map-style dataset's can only change the samples, and are left alone."""
    owners = [source, *samplers_of(source)]
    if isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset):
        owners.append(source.dataset)
    if isinstance(owners[-1], ChainDataset):
        owners.extend(owners[-1].datasets)
    return generators_in(owners)
