"""One of two ranks under the Hugging Face Trainer, on cards: `hf_trainer.py DIRECTORY`.

It writes to rankN.json where the parts of the batch were inside `forward`.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments

import batchmove as bm
from batchmove.transformers import BatchMoveTrainerMixin

RANKS = 2
ROWS = [{"x": torch.ones(2), "times": torch.tensor(1001.0), "lengths": 2, "labels": row} for row in range(5)]


class Model(torch.nn.Linear):
    def forward(self, x, times, lengths, labels):
        self.seen.add(f"x on {x.device}, times {times.dtype}, lengths on {lengths.device}")
        return {"loss": super().forward(x).float().mean(), "logits": times}


class OwnLoaders(BatchMoveTrainerMixin, Trainer):
    batch_mover = bm.Mover(keep=["lengths"], dtype={"times": None})


class OurLoaders(OwnLoaders):
    def get_train_dataloader(self):
        return bm.Prefetcher(bm.DatasetLoader(ROWS, 2), self.args.device, mover=self.batch_mover)

    def get_test_dataloader(self, test_dataset):
        return bm.DatasetLoader(ROWS, 1)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def run(cls, dataset=ROWS, **options):
    AcceleratorState._reset_state()
    model = Model(2, 2)
    model.seen = set()
    options |= {"max_steps": 2, "optim": "sgd", "save_strategy": "no", "per_device_train_batch_size": 1}
    trainer = cls(model, TrainingArguments("output", disable_tqdm=True, **options), train_dataset=dataset)
    try:
        trainer.train()
    except bm.BatchMoveError as error:
        return str(error)
    output = trainer.predict(ROWS)
    return {"seen": sorted(model.seen), "times": output.predictions.tolist(), "labels": output.label_ids.tolist()}


if __name__ == "__main__":
    warnings.simplefilter("error", bm.BatchMoveWarning)
    os.chdir(sys.argv[1])
    torch.cuda.device_count = lambda: RANKS  # a machine with one card for each rank
    torch.distributed.init_process_group("gloo")  # before the Trainer asks for NCCL, which drycuda lacks
    report = {
        "DDP": run(OurLoaders),
        "DDP, with the Trainer's loaders": run(OwnLoaders),
        "dispatched": run(OwnLoaders, Stream()),
        "not dispatched": run(OwnLoaders, Stream(), accelerator_config={"dispatch_batches": False}),
        "FSDP2": run(OurLoaders, fsdp=True, fsdp_config={"version": 2}, bf16=True),
    }
    Path(f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
