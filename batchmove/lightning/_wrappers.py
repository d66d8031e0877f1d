"""Find the wrappers that would move or cast the batch a second time, and have it carried through each."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from batchmove.lightning._carrying import Call, Carrier
from batchmove.lightning._run import Run

Hook = Callable[[tuple[Any, ...], dict[str, Any]], Call]


def attach(run: Run) -> None:
    def guard() -> None:
        wrapper, fsdp = run.trainer.strategy.model, sys.modules.get("torch.distributed.fsdp")
        sharded = [] if fsdp is None else _sharded_modules(run.module, fsdp)
        if wrapper is run.module and not sharded:
            return
        carrier = Carrier(run)
        may_cast = not isinstance(wrapper, nn.parallel.DistributedDataParallel) or wrapper.mixed_precision is not None
        if sharded or (may_cast and run.has_transfer_hooks()):
            carrier.remember_ruled_tensors()
        if wrapper is not run.module:
            run.dtype = _declared_cast(wrapper) or run.dtype
            _guard_step(run, carrier)
        for module in sharded:
            assert fsdp is not None
            _guard_sharded(run, carrier, module, fsdp)

    run.after_setup(guard)


def _declared_cast(wrapper: Any) -> torch.dtype | None:
    """What FSDP or DDP says that it casts its inputs to. The transfer then does that, and nothing is cast twice."""
    policy = getattr(wrapper, "mixed_precision", None)
    if os.environ.get("FSDP_USE_FULL_PREC_IN_EVAL") == "1" or not getattr(policy, "cast_root_forward_inputs", True):
        return None
    return getattr(policy, "param_dtype", None)


def _guard_step(run: Run, carrier: Carrier) -> None:
    """Lightning runs each step by calling the strategy's wrapper, which calls the module."""
    guarded: list[nn.Module] = []
    arrivals: list[Any] = []

    def remove_arrivals() -> None:
        while arrivals:
            arrivals.pop().remove()

    def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # The module has this hook only until it is called, so that a copy or an export of it never does.
        arrivals.append(_before_forward(run.module, unpack, first=True))
        return carrier.pack_step(args, kwargs)

    def unpack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        remove_arrivals()
        return carrier.unpack(args, kwargs)

    def guard() -> None:
        if (wrapper := run.trainer.strategy.model) not in guarded and wrapper is not run.module:
            guarded.append(wrapper)
            run.on_end(_before_forward(wrapper, pack).remove)

    guard()
    run.before(run.trainer.strategy, "on_train_start", guard)  # a callback may have wrapped the module anew
    run.on_end(remove_arrivals)


def _sharded_modules(root: nn.Module, fsdp: ModuleType) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)]


def _guard_sharded(run: Run, carrier: Carrier, module: Any, fsdp: ModuleType) -> None:
    """FSDP is a wrapper around a module. FSDP2 is a hook on the module itself, so ours go on either side of that."""
    pack, unpack = torch.compiler.disable(carrier.pack_parts), torch.compiler.disable(carrier.unpack)
    is_wrapper = isinstance(module, fsdp.FullyShardedDataParallel)
    run.on_end(_before_forward(module, pack, first=not is_wrapper).remove)
    run.on_end(_before_forward(module.module if is_wrapper else module, unpack, first=is_wrapper).remove)
    for name, method in list(vars(module).items()):
        if inspect.ismethod(method) and method.__code__.co_qualname.startswith("register_fsdp_forward_method."):
            _guard_forward_method(run, module, name, pack, unpack, fsdp)


def _guard_forward_method(run: Run, module: nn.Module, name: str, pack: Hook, unpack: Hook, fsdp: ModuleType) -> None:
    """`register_fsdp_forward_method` uses no hook. So register the method again, with `unpack` inside."""
    registered = getattr(module, name)

    def call_after(hook: Hook, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = hook(args, kwargs)
        return method(*args, **kwargs)

    run.on_end(lambda: setattr(module, name, registered))
    method = registered.__wrapped__
    setattr(module, name, functools.update_wrapper(functools.partial(call_after, unpack, method), method))
    fsdp.register_fsdp_forward_method(module, name)
    run.wrap(module, name, functools.partial(call_after, pack))


def _before_forward(module: nn.Module, hook: Hook, first: bool = False) -> torch.utils.hooks.RemovableHandle:
    return module.register_forward_pre_hook(lambda _, *call: hook(*call), prepend=first, with_kwargs=True)
