"""Real processes, on loopback."""

import re

import pytest

import batchmove as bm
from tests.helpers import by_rank, run, torchrun

SCRIPT = "tests/scripts/under_lightning.py"


def rows(ranks, epoch):
    return [row for rank in ranks for number, batch in rank["train"] if number == epoch for row in batch]


def assert_exact(ranks):
    assert len(ranks) == 2 and len(ranks[0]["train"]) == len(ranks[1]["train"]) == 10
    assert sorted(rows(ranks, 0)) == sorted(rows(ranks, 1)) == list(range(33)) and rows(ranks, 0) != rows(ranks, 1)
    assert sorted(ranks[0]["val"] + ranks[1]["val"]) == sorted([*range(33)] * 2)
    assert all(rank["mean"] == pytest.approx(16, abs=1e-5) and rank["warnings"] == [] for rank in ranks)


@pytest.mark.parametrize(
    ("strategy", "package"), [("ddp_spawn", "lightning.pytorch"), ("ddp_fork", "pytorch_lightning")]
)
def test_every_example_once_and_an_exact_mean(strategy, package, tmp_path):
    run(SCRIPT, "plain", strategy, tmp_path, PACKAGE=package)
    assert_exact(by_rank(tmp_path))


def test_two_nodes(tmp_path):
    torchrun(1, SCRIPT, "plain", "ddp", tmp_path, 1, 2, nodes=2)
    assert_exact(by_rank(tmp_path))


def test_resuming_on_the_same_and_on_other_world_sizes(tmp_path):
    def resume(name, checkpoint, processes):
        (directory := tmp_path / name).mkdir()
        run(SCRIPT, "resume", "ddp_fork", directory, processes, CHECKPOINT=str(tmp_path / checkpoint))
        return by_rank(directory)

    run(SCRIPT, "save", "ddp", tmp_path)
    assert_exact(whole := by_rank(tmp_path))
    assert [rank["train"] for rank in resume("same", "step=3.ckpt", 2)] == [rank["train"][3:] for rank in whole]
    for processes in (1, 4):
        ranks = resume(str(processes), "step=3.ckpt", processes)
        before = rows([{"train": rank["train"][:3]} for rank in whole], 0)
        assert sorted(before + rows(ranks, 0)) == sorted(rows(ranks, 1)) == list(range(33))
        assert sum(len(rank["val"]) for rank in ranks) == 66


def test_a_lambda_registered_under_the_main_guard_reaches_spawned_ranks(tmp_path):
    run(SCRIPT, "handler", "ddp_spawn", tmp_path)
    assert [rank["train"] for rank in by_rank(tmp_path)] == [[[0, [133]]]] * 2


@pytest.mark.parametrize(("uneven", "steps"), [("drop", 3), ("pad", 5)])
def test_streams_of_unequal_length_finish(uneven, steps, tmp_path):
    run(SCRIPT, uneven, "ddp_fork", tmp_path)
    ranks = by_rank(tmp_path)
    assert [len(rank["train"]) for rank in ranks] == [2 * steps] * 2
    assert all(bool(rank["warnings"]) == (uneven == "drop") and rank["mean"] == 63 / 8 for rank in ranks)


def test_a_raw_iterator_is_shared_out_under_spawn_and_a_plain_dataloader_too(tmp_path):
    run(SCRIPT, "raw", "ddp_spawn", tmp_path)
    ranks = by_rank(tmp_path)
    assert sorted(rows(ranks, 0)) == sorted(rows(ranks, 1)) == list(range(33))
    assert all(rank["warnings"] == [] and len(rank["val"]) == 8 for rank in ranks)


@pytest.mark.parametrize(
    ("scenario", "message"), [("hand-wrapped", "set prefetch_depth"), ("differing", "the vocabulary of 'text'")]
)
def test_ranks_that_would_train_on_the_wrong_data_stop(scenario, message, tmp_path):
    assert message in run(SCRIPT, scenario, "ddp_fork", tmp_path, code=1)


def test_the_note_on_a_failure_reaches_the_parent(tmp_path):
    output = run(SCRIPT, "failing", "ddp_spawn", tmp_path, code=1).partition("ProcessRaisedException")[2]
    saved = bm.load_batch(tmp_path / "failed" / "train-epoch1-batch3-rank1.pt")
    assert "rank 1, stage train, epoch 1, batch 3" in output
    assert re.search(r"dataset rows? ([\d, ]+)", output)[1] == ", ".join(map(str, saved.row.tolist()))


def test_loaders_and_ddp_in_a_plain_loop():
    output = torchrun(2, "tests/scripts/under_torchrun.py")
    assert "rank 0 is done" in output and "rank 1 is done" in output


def test_exact_means_and_ordered_predictions_also_with_an_idle_rank():
    output = torchrun(2, "tests/scripts/evaluating.py")
    assert "rank 0 is done" in output and "rank 1 is done" in output


def test_behind_a_prefetcher_every_rank_names_one_ranks_error():
    output = torchrun(2, "tests/scripts/failing_rank.py")
    assert "rank 0 is done" in output and "rank 1 is done" in output


def test_sources_are_shared_out_and_resumed_on_two_ranks():
    output = torchrun(2, "tests/scripts/sharing_sources.py")
    assert "rank 0 is done" in output and "rank 1 is done" in output
