"""Lightning's own FSDP and model-parallel strategies, in two processes over gloo."""

import pytest
import torch

from tests.cuda.scripts import sharded_fit
from tests.drycuda import processes

FULL, HALF = ([f"cuda torch.{dtype}", "cpu", 1001, f"torch.{dtype}"] for dtype in ("float32", "bfloat16"))
# What the step gets, and what the network inside it gets.
EXPECTED = {fit: (FULL if fit.startswith("fsdp2 net") else HALF, HALF) for fit in sharded_fit.FITS}
EXPECTED["fsdp 32-true"] = (FULL, FULL)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return processes.reports_of(sharded_fit, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("fit", EXPECTED)
def test_the_rules_hold_and_all_else_is_cast_as_the_wrapper_would(ranks, fit):
    step, net = EXPECTED[fit]
    for rank in ranks:
        assert rank[fit]["step"] == [step] * 8 and rank[fit]["net"] == [net] * 4


@pytest.mark.parametrize("fit", EXPECTED)
def test_it_learns_as_a_plain_loop_on_the_cpu_does(ranks, fit):
    net, losses = sharded_fit.Net([]), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for first, second in zip(*(rank[fit]["rows"] for rank in ranks), strict=True):
        optimizer.zero_grad()
        (loss := net(sharded_fit.collate(first + second))).backward()
        optimizer.step()
        losses.append(loss.item())
    means = torch.tensor([rank[fit]["losses"] for rank in ranks]).mean(0)
    assert means.tolist() == pytest.approx(losses, rel=1e-5 if EXPECTED[fit][1] == FULL else 0.05)


@pytest.mark.parametrize("evaluation", sharded_fit.EVALUATIONS)
@pytest.mark.parametrize("kind", sharded_fit.UNEVEN)
def test_evaluation_counts_each_sample_once_though_one_rank_runs_out(ranks, evaluation, kind):
    values = sorted(sharded_fit.VALUES[: 1 if kind == "one row" else None].tolist())
    reports = [rank[evaluation][kind] for rank in ranks]
    assert sorted(reports[0]["predicted"] + reports[1]["predicted"]) == values
    sums = {f"rank {rank}": sum(report["predicted"]) for rank, report in enumerate(reports)}
    for report in reports:
        assert report["logged"] == pytest.approx({"mean_epoch": sum(values) / len(values), **sums})
        assert report["metric"] == values
