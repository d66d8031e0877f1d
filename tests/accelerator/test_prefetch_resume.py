import pytest

import batchmove as bm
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
