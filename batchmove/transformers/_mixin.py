"""`BatchMoveTrainerMixin`: the methods of the Trainer that are overridden, for moving, training and evaluating.

Users make their loaders in `get_train_dataloader` and its like, and their class comes before the mixin, so the mixin
cannot override those. It meets a loader where the Trainer first passes it on: in `set_initial_training_values` for
training, and in `evaluation_loop` for `evaluate` and `predict`.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import get_last_checkpoint, unwrap_peft_model

from batchmove._core.errors import BatchMoveError, UsageError
from batchmove._epochs.seeding import host_generators_kept
from batchmove._loaders.base import Loader
from batchmove._loaders.prefetch import innermost
from batchmove._mover import Mover
from batchmove._pickles import public_in
from batchmove.transformers import _moving
from batchmove.transformers._evaluation import evaluate, with_own_dataloader_wrapped
from batchmove.transformers._training import Training, TrainingValues

_PRIVATE_HOOKS = ("_init_training_state", "_run_epoch", "_prepare_input")
"""No public method sets where a resume begins or how long an epoch is, or keeps the Trainer from moving a tensor."""

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


@public_in("transformers")
class BatchMoveTrainerMixin(_Base):  # type: ignore[misc]
    """Makes the Hugging Face Trainer move any batch, and resume and evaluate exactly with batchmove's loaders.

    It must come before the Trainer: `class MyTrainer(BatchMoveTrainerMixin, Trainer)`. Return the loaders from
    `get_train_dataloader`, `get_eval_dataloader` and `get_test_dataloader`. The Trainer's own loaders resume and
    evaluate as they do without the mixin.

    Attributes:
        batch_mover: The rules: a `Mover`, or a dict of its options. Patterns start at the batch.
        evaluated_rows: The dataset row of each entry that the last `evaluate` or `predict` had outputs for. They are
            not 0, 1, 2 and so on if rows were skipped or not drawn. `None` if the loader does not know its rows.
    """

    batch_mover: Mover | Mapping[str, Any] | None = None
    evaluated_rows: list[int] | None = None

    __checkpoint: str | None = None
    __training: Training | None = None
    """It is there while `train` runs with one of our loaders."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(BatchMoveTrainerMixin)]:
            bases = sorted(cls.__bases__, key=lambda base: not issubclass(base, BatchMoveTrainerMixin))
            raise UsageError(
                f"in {cls.__name__}, BatchMoveTrainerMixin comes after the Trainer, whose methods would win in "
                f"silence. Write:\n    class {cls.__name__}({', '.join(base.__name__ for base in bases)}):"
            )
        if missing := [name for name in _PRIVATE_HOOKS if not hasattr(Trainer, name)]:
            raise BatchMoveError(
                f"BatchMoveTrainerMixin needs Trainer.{missing[0]}, which this release of transformers lacks. "
                "It is tested with transformers 5.27."
            )

    def _prepare_input(self, data: Any) -> Any:
        moved = _moving.move(self, data)
        # `compute_loss` may pop the labels, and a batch in which nothing had to move is still the loader's own.
        return copy.copy(moved) if moved is data and isinstance(moved, Mapping) else moved

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. One of our loaders goes on with the first batch that the checkpoint has not learnt from."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True  # the Trainer raises for True
        self.__checkpoint = resume_from_checkpoint or None
        _have_model_wrapped(self)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.__end_training()

    def __end_training(self) -> None:
        training, self.__training = self.__training, None
        if training is not None:
            training.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As the Trainer's. On a resume it loads our loader's state, and counts the updates that are left from that."""
        self.__end_training()  # `auto_find_batch_size` begins again
        self.__prepare(dataloader)
        if not isinstance(innermost(dataloader), Loader):
            return super().set_initial_training_values(args, dataloader)
        self.__training = Training(dataloader, args)
        if self.__checkpoint is not None and not args.ignore_data_skip:
            self.__training.load(self.__checkpoint)
        return self.__training.schedule(TrainingValues(*super().set_initial_training_values(args, dataloader)))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        by_arithmetic = super()._init_training_state(*args, **kwargs)
        if self.__training is None:
            return by_arithmetic
        self.state.num_train_epochs = self.__training.reckoned_epochs
        return self.__training.start(*by_arithmetic)

    def _run_epoch(self, **arguments: Any) -> Any:
        if self.__training is not None:
            arguments |= self.__training.begin_epoch(arguments["epoch"], self.state)
        return super()._run_epoch(**arguments)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """As the Trainer's. One of our loaders is at its place already, so no batch of it is skipped."""
        if self.__training is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. It notes our loader's state before and after these batches, for a checkpoint."""
        fetch = functools.partial(super().get_batch_samples, epoch_iterator, *args, **kwargs)
        if self.__training is None:
            return fetch()
        return self.__training.draw(self.state.global_step, epoch_iterator, fetch)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's. Into a checkpoint it also puts the state of our loader."""
        super().save_model(output_dir, _internal_call)
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint and self.__training is not None and self.args.should_save:
            self.__training.save(str(output_dir), self.state.global_step, self.control.should_epoch_stop)

    # Evaluating.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. While one of our loaders trains, it takes no random number from that run.

        A resume from an epoch's last step leaves out that epoch's evaluation, and must draw the same dropout after it.
        """
        with contextlib.nullcontext() if self.__training is None else host_generators_kept():
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. With one of our loaders, each sample counts once, and outputs are in dataset order."""
        self.__prepare(dataloader)
        self.evaluated_rows = None
        if not self.__ranks_share_batches():
            dataloader = with_own_dataloader_wrapped(dataloader)
        if not isinstance(innermost(dataloader), Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.__training is not None and innermost(dataloader) is innermost(self.__training.loader):
            raise UsageError(
                "the training loader is in the middle of its epoch, so it cannot be evaluated on too. Make a new "
                "loader in get_eval_dataloader."
            )
        return evaluate(self, super(), dataloader, *args, **kwargs)

    def __prepare(self, dataloader: Any) -> None:
        _moving.stop_accelerate_moving(self, dataloader)
        if _is_causal_but_unmarked(self.model):
            self._loss_shifts_labels = True
        if self.__ranks_share_batches() and isinstance(innermost(dataloader), Loader):
            raise BatchMoveError(
                "under the Trainer's tensor, context or sequence parallelism, several ranks must get the same batch, "
                "but batchmove's loaders would give each its own. Use the Trainer's own loaders there."
            )

    def __ranks_share_batches(self) -> bool:
        return bool(self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1)


def _have_model_wrapped(trainer: Any) -> None:
    """After an `evaluate`, accelerate takes the model for ready and leaves DDP out. Each rank would train its own."""
    wants_ddp = trainer.accelerator.distributed_type.startswith("MULTI_")
    if wants_ddp and not any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
        trainer.model_wrapped = trainer.model
        vars(trainer.model).pop("_is_accelerate_prepared", None)


def _is_causal_but_unmarked(model: Any) -> bool:
    """The Trainer knows a causal model by "ForCausalLM" in its class's name, which `GPT2LMHeadModel` lacks.

    It then counts each text's first token, which is never predicted, and the loss of short texts is far too low.
    """
    model = unwrap_peft_model(model)
    names = {cls.__name__ for cls in type(model).__mro__}
    return getattr(model, "loss_type", "") is None and not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
