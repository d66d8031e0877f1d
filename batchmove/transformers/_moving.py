"""Move a batch by the rules of `batch_mover`, and keep everyone else from moving it.

With `keep=["lengths"]`, three others would still put the lengths on the card: the loader that accelerate has prepared,
the Trainer itself, and the wrapper around the model, inside `forward`. The mixin replaces the Trainer's move with
`move`. accelerate's and DDP's are turned off. FSDP's cannot be, so ruled tensors cross it inside a plain object.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.errors import BatchMoveError, UsageError, quoted
from batchmove._core.inspect import tensors_in
from batchmove._mover import PLAIN, Mover, move_rules, mover_for, options_of, routes_of, with_options
from batchmove._torch_compat import hidden_from_dynamo

Call = tuple[tuple[Any, ...], dict[str, Any]]

_IS_SHARDED: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
"""The models whose wrappers have been seen to, and whether FSDP is among those."""
_RULED = WeakIdKeyDictionary()
"""Used as a set: the moved tensors that a `keep` or `dtype` rule speaks for."""


def mover_of(trainer: Any) -> Mover:
    given = trainer.batch_mover
    if isinstance(given, Mapping):
        return mover_for(given)
    if given is not None and not isinstance(given, Mover):
        raise UsageError(
            f'batch_mover must be a batchmove.Mover or a dict of its options, such as {{"keep": ["lengths"]}}, '
            f"not {quoted(given)}."
        )
    return given or PLAIN


def move(trainer: Any, batch: Any) -> Any:
    mover = casting = mover_of(trainer)
    if options_of(mover)["keep"] and (trainer.args.n_gpu > 1 or trainer.is_model_parallel):
        raise BatchMoveError(
            "the keep rules of batch_mover cannot hold: with several cards in one process, the Trainer's DataParallel "
            "or the model's device_map moves every tensor. Start one process for each card, with torchrun."
        )
    if trainer.is_deepspeed_enabled:
        casting = _then_casting(mover, trainer.accelerator.state.deepspeed_plugin.hf_ds_config.dtype())
    moved = casting.move(batch, trainer.args.device)
    rule, model = move_rules(mover).rule, trainer.model_wrapped
    if model not in _IS_SHARDED:
        _IS_SHARDED[model] = _stop_wrappers_moving(model)
    if _IS_SHARDED[model] and rule is not None:
        for place in tensors_in(moved, routes_of(mover), rule):
            if place.kept or (place.rule is not None and place.rule.matched):
                _RULED[place.obj] = True
    return moved


@functools.lru_cache(maxsize=8)
def _then_casting(mover: Mover, dtype: torch.dtype) -> Mover:
    """Under DeepSpeed the Trainer casts all floats. Here it is only those that have no rule of their own."""
    own = options_of(mover)["dtype"]
    if isinstance(own, torch.dtype):
        return mover
    return with_options(mover, dtype={**(own or {}), "**": (own or {}).get("**", dtype)})


def stop_accelerate_moving(trainer: Any, loader: Any) -> None:
    if not options_of(mover_of(trainer))["keep"]:
        return
    if isinstance(loader, DataLoaderShard):
        loader.device = None
    elif isinstance(loader, DataLoaderDispatcher):
        raise BatchMoveError(
            "the keep rules of batch_mover cannot hold: accelerate sends each batch from rank 0 to the cards. Pass "
            'accelerator_config={"dispatch_batches": False} to TrainingArguments, or use an IterableLoader.'
        )


def _stop_wrappers_moving(model: nn.Module) -> bool:
    """Returns whether there is a module of FSDP's."""
    fsdp, is_sharded = sys.modules.get("torch.distributed.fsdp"), False
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module.device_ids = None
        elif fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            # FSDP is a wrapper around a module. FSDP2 is a hook on the module itself, so ours go on either side of it.
            inner = module.module if isinstance(module, fsdp.FullyShardedDataParallel) else module
            module.register_forward_pre_hook(functools.partial(_each_argument, _hide), with_kwargs=True, prepend=True)
            inner.register_forward_pre_hook(functools.partial(_each_argument, _reveal), with_kwargs=True)
            is_sharded = True
    return is_sharded


class _HiddenArgument:
    def __init__(self, value: Any) -> None:
        self.value = value


@hidden_from_dynamo
def _each_argument(change: Callable[[Any], Any], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return tuple(map(change, args)), {name: change(value) for name, value in kwargs.items()}


def _hide(argument: Any) -> Any:
    """Activations stay in the open, since FSDP hooks their backward pass."""
    tensors = [place.obj for place in tensors_in(argument, routes_of(PLAIN))] if _RULED else []
    is_ruled = any(tensor in _RULED for tensor in tensors)
    return _HiddenArgument(argument) if is_ruled and not any(tensor.requires_grad for tensor in tensors) else argument


def _reveal(argument: Any) -> Any:
    return argument.value if isinstance(argument, _HiddenArgument) else argument
