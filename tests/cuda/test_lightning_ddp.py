"""Lightning's own CUDA accelerator and DDP strategy, in two processes over gloo."""

import pytest

from tests.cuda.scripts import ddp_fit
from tests.drycuda import processes

both_fits = pytest.mark.parametrize("fit", ["plain", "prefetched"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return processes.reports_of(ddp_fit, tmp_path_factory.mktemp("ranks"))


def rows_of_each_step(ranks, fit):
    """The rows of both ranks together."""
    return [a["rows"] + b["rows"] for a, b in zip(*(rank[fit]["steps"] for rank in ranks), strict=True)]


@both_fits
def test_each_rank_gets_its_own_device_and_kept_tensors_stay_on_the_host(ranks, fit):
    for number, rank in enumerate(ranks):
        found = {(*step["devices"], step["prefetched"]) for step in rank[fit]["steps"]}
        assert found == {(f"cuda:{number}", f"cuda:{number}", "cpu", fit == "prefetched")}


@both_fits
def test_each_epoch_has_every_row_once(ranks, fit):
    rows = [row for step in rows_of_each_step(ranks, fit) for row in step]
    assert sorted(rows[: ddp_fit.ROWS]) == sorted(rows[ddp_fit.ROWS :]) == list(range(ddp_fit.ROWS))


@both_fits
def test_the_weights_equal_those_of_a_plain_loop_on_the_cpu(ranks, fit):
    model = ddp_fit.Regression()
    untrained, optimizer = model.weights(), model.configure_optimizers()
    for rows in rows_of_each_step(ranks, fit):
        optimizer.zero_grad()
        model.loss(ddp_fit.collate(rows)).backward()
        optimizer.step()
    assert model.weights() != pytest.approx(untrained, abs=0.01)
    assert ranks[0][fit]["weights"] == ranks[1][fit]["weights"] == pytest.approx(model.weights(), abs=1e-5)
