"""One of two ranks under the Hugging Face Trainer: `under_hf_trainer.py DIRECTORY`.

It runs each scenario, and writes to rankN.json the traceback of those that fail. DIRECTORY/alone holds the checkpoints
of a fit on one rank.
"""

import gc
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import batchmove as bm
from tests.transformers import accelerate_recipe, kit
from tests.transformers.kit import LOADERS, SIZE, TEXTS


def shuffled():
    return kit.budget_loader(shuffle=True)


def of_all_ranks(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def resumes(folder, kind):
    length = {"max_steps": 5} if kind == "stream" else {}
    whole = kit.assert_resumes_exactly(
        folder, lambda: LOADERS[kind](True), [1, 2], gradient_accumulation_steps=3, **length
    )
    batches = [batch for step in zip(*of_all_ranks(whole.model.seen), strict=True) for batch in step]
    assert sorted([row for batch in batches for row in batch][: 2 * SIZE]) == sorted([*range(SIZE)] * 2)


def predicts(folder, kind):
    made = kit.trainer(folder, lambda: LOADERS[kind](False))
    kit.assert_predicts_each_row_once(made.predict(TEXTS))
    assert made.evaluate()["eval_loss"] == pytest.approx(11)


def uneven_stream(size, **options):
    return bm.IterableLoader(lambda: (kit.collate([row]) for row in range(size)), shard=True, **options)


WITH_FILLERS = {
    "one row": (1, lambda: kit.rows_loader(4, size=1)),
    "five rows": (5, lambda: kit.rows_loader(1, size=5, shuffle=True)),
    "a DataLoader": (SIZE, kit.torchs_loader),
    "a stream": (5, lambda: uneven_stream(5)),
    "a stream of one": (1, lambda: uneven_stream(1)),
    "ranks that finish alone": (5, lambda: uneven_stream(5, uneven="allow")),
    "every rank reads all": (5, lambda: kit.rows_loader(2, size=5, shard=False)),
}


def counts_once(folder, kind):
    size, make_loader = WITH_FILLERS[kind]
    kit.assert_predicts_each_row_once(kit.trainer(folder, make_loader).predict(TEXTS), size)
    given = {"compute_metrics": kit.RunningMetric()}
    metrics = kit.trainer(folder, make_loader, given=given, batch_eval_metrics=True).evaluate()
    assert (metrics["eval_rows"], metrics["eval_results"]) == (list(range(size)), 1)


def weighs_by_tokens(folder, _):
    model, collate = kit.language_model(), kit.collate_for_language
    loaders = {SIZE: kit.budget_loader(collate_fn=collate), 5: kit.rows_loader(1, size=5, collate_fn=collate)}
    for size, loader in loaders.items():
        made = kit.trainer(folder, lambda loader=loader: loader, model, include_for_metrics=["inputs"])
        assert made.evaluate()["eval_loss"] == pytest.approx(kit.loss_of_one_batch(model, size), rel=1e-5)
        assert made.args.average_tokens_across_devices


def steps_as_on_one_large_batch(folder, _):
    """Two ranks, with batches of unequal sizes, accumulate a whole epoch."""
    model, reference = kit.language_model(), kit.language_model().eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "gradient_accumulation_steps": 99}
    loader = kit.budget_loader(collate_fn=kit.collate_for_language)
    kit.trainer(folder, lambda: loader, model, save_strategy="no", **options).train()
    reference(**kit.collate_for_language(range(SIZE))).loss.backward()
    for trained, before in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(trained, before - 0.1 * before.grad)


def goes_on_from_one_rank(folder, _):
    first = json.loads((folder.parent / "alone/seen.json").read_text())[:3]
    rest = kit.fit(folder, shuffled, folder.parent / "alone/checkpoint-3", eval_strategy="epoch")
    batches = first + [batch for seen in of_all_ranks(rest.model.seen) for batch in seen]
    assert sorted(row for batch in batches for row in batch) == sorted([*range(SIZE)] * 2)
    assert [log["eval_loss"] for log in rest.state.log_history if "eval_loss" in log] == pytest.approx([11, 11])


def leaves_out_skipped_rows(folder, _):
    kit.assert_leaves_out_the_bad_rows(folder, kit.skipping_loader)


def trains_epochs_of_varying_length(folder, _):
    whole = kit.assert_resumes_exactly(folder, lambda: kit.rows_loader(batch_sampler=kit.Varying()), [1, 2, 4])
    batches = [batch for seen in of_all_ranks(whole.model.seen) for batch in seen]
    assert sorted(row for batch in batches for row in batch) == sorted([*range(SIZE)] * 2)


def refuses_ranks_that_finish_alone(folder, _):
    with pytest.raises(bm.BatchMoveError, match="would hang"):
        kit.fit(folder, lambda: uneven_stream(5, uneven="allow"), max_steps=4)


def syncs_gradients_after_an_evaluation(folder, _):
    made = kit.trainer(folder, shuffled, num_train_epochs=1, save_strategy="no")
    for _ in range(2):
        made.evaluate()
        made.train()
        assert torch.equal(*of_all_ranks(made.model.weight.detach()))


def runs_the_accelerate_recipe(folder, _):
    accelerate_recipe.assert_resumes_and_collects(folder)


FOR_EACH_KIND = {resumes: LOADERS, predicts: LOADERS, counts_once: WITH_FILLERS}
ONCE = [weighs_by_tokens, steps_as_on_one_large_batch, goes_on_from_one_rank, refuses_ranks_that_finish_alone]
ONCE += [leaves_out_skipped_rows, trains_epochs_of_varying_length, syncs_gradients_after_an_evaluation]
SCENARIOS = {f"{run.__name__}: {kind}": (run, kind) for run, kinds in FOR_EACH_KIND.items() for kind in kinds}
SCENARIOS |= {run.__name__: (run, None) for run in [*ONCE, runs_the_accelerate_recipe]}

if __name__ == "__main__":
    warnings.simplefilter("error", bm.BatchMoveWarning)
    dist.init_process_group("gloo")
    gc.freeze()  # each `train` runs the collector
    report = {}
    for number, (name, (run, kind)) in enumerate(SCENARIOS.items()):
        try:
            report[name] = run(Path(sys.argv[1], str(number)), kind)
        except Exception:
            report[name] = traceback.format_exc()
    Path(sys.argv[1], f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
