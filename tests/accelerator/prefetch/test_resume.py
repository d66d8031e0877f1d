import itertools

import pytest
import torch

import batchmove as bm
from tests.accelerator.device import DEVICE
from tests.loaders.resumable import LOADERS, check_resume


@pytest.mark.parametrize("kind", ["bucket", "stream"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_resume_counts_what_was_consumed(kind, sets_epoch, tmp_path):
    check_resume(lambda: bm.Prefetcher(LOADERS[kind]()), tmp_path, sets_epoch)


@pytest.mark.parametrize("kind", ["dataset", "stream", "seekable"])
@pytest.mark.parametrize("seed", range(4))
def test_prefetching_does_not_disturb_a_chain_of_stops_and_resumes(kind, seed, tmp_path):
    pytest.importorskip("pytorch_lightning")
    from tests.accelerator.lightning_support import trainer
    from tests.lightning.test_interrupted_fits import check_chain

    check_chain(kind, seed, tmp_path / "last.ckpt", trainer, prefetch_depth=2)


class Stops:
    """A dataset and a batch type, either of which raises once at one row."""

    def __init__(self, error=None, loading=None, moving=None):
        self.error, self.rows = error, {"loading": loading, "moving": moving}

    def at(self, stage, row):
        if self.rows[stage] == row:
            self.rows[stage] = None
            raise self.error
        return row

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return self.at("loading", row)

    def prefetcher(stops):
        class Batch(list):
            def to(self, *args, **kwargs):
                return stops.at("moving", self[0])

        return bm.Prefetcher(bm.DatasetLoader(stops, 1, collate_fn=Batch), DEVICE)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("stage", ["loading", "moving"])
@pytest.mark.parametrize("row", [0, 2, 5])
@pytest.mark.parametrize("earlier_epochs", [0, 1])
def test_a_stop_loses_nothing_that_was_read_ahead(error, stage, row, earlier_epochs):
    stopped, resumed, seen = (stops := Stops(error)).prefetcher(), Stops().prefetcher(), []
    for _ in range(earlier_epochs):
        list(stopped)
    stops.rows[stage], batches = row, iter(stopped)
    with pytest.raises(error):
        seen.extend(batches)
    resumed.load_state_dict(stopped.state_dict())
    assert seen + list(resumed) == list(range(8))
    assert seen + list(batches) == [each for each in range(8) if each != row or error is KeyboardInterrupt]


def test_a_source_that_makes_its_batches_on_the_device_is_checked_too():
    def source(rows):
        return bm.IterableLoader(lambda: (torch.tensor([row, row + 1]).to(DEVICE) for row in rows))

    list(itertools.islice(stopped := source(range(8)), 4))
    (resumed := source(range(8))).load_state_dict(stopped.state_dict())
    assert len(list(resumed)) == 4
    (resumed := source(range(8, 0, -1))).load_state_dict(stopped.state_dict())
    with pytest.raises(bm.BatchMoveError, match="other batches"):
        list(resumed)
