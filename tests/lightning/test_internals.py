"""Each private name of Lightning's that the package relies on."""

import inspect

import pytest

from batchmove.lightning import _internals
from tests.helpers import t
from tests.lightning.recorder import STAGES, recorder, run_stage, trainer
from tests.loaders.resumable import LOADERS


def test_the_methods_that_are_wrapped(pl):
    used = trainer(pl, use_distributed_sampler=False)
    assert "model" in inspect.signature(getattr(used, _internals.RUN)).parameters
    assert callable(used.fit_loop._load_combined_loader_states) and used.fit_loop._data_fetcher is None
    assert not _internals.adds_distributed_samplers(used)
    for results in _internals.result_collections(used):
        assert list(inspect.signature(getattr(results, _internals.WEIGH)).parameters) == ["value", "batch_size", "meta"]
        assert (results.batch, results.batch_size) == (None, None)


@pytest.mark.parametrize("stage", STAGES)
def test_what_is_read_during_a_step(pl, stage):
    def look(module, batch):
        combined = _internals.combined_loader(module.trainer)
        assert combined.flattened == [loader] and _internals.is_sequential(combined) == (stage != "fit")
        assert _internals.datamodule_in_use(module.trainer) is None
        return len(module.seen) < 1 or 1 / 0

    loader = LOADERS["stream"]()
    with pytest.raises(ZeroDivisionError) as caught:
        run_stage(trainer(pl), stage, recorder(pl, look, mixin=False), loader)
    assert _internals.failing_step(caught.value) == (t(1) + 1, 1, 0)
