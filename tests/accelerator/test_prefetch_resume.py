import pytest

import batchmove as bm
from tests.loaders.resumable import LOADERS, check_resume


@pytest.mark.parametrize("kind", ["bucket", "stream"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_resume_counts_what_was_consumed(kind, sets_epoch, tmp_path):
    check_resume(lambda: bm.Prefetcher(LOADERS[kind]()), tmp_path, sets_epoch)
