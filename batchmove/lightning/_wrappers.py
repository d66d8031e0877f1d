"""Keep DistributedDataParallel from moving the batch a second time."""

import torch

from batchmove import _torch_compat
from batchmove._parallel.distributed import without_input_move
from batchmove.lightning._run import Run


def attach(run: Run) -> None:
    def stop_second_move() -> None:
        ddp = run.trainer.strategy.model
        is_ddp = isinstance(ddp, torch.nn.parallel.DistributedDataParallel)
        if is_ddp and ddp.device_ids and _torch_compat.PRE_FORWARD not in vars(ddp):
            run.wrap(
                ddp, _torch_compat.PRE_FORWARD, lambda original, *a, **k: without_input_move(ddp, original, (a, k))
            )

    run.after_setup(stop_second_move)
    run.before(run.trainer.strategy, "on_train_start", stop_second_move)
