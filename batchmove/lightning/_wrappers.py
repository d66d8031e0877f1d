"""Carry a batch through DDP, FSDP or DeepSpeed untouched.

These wrappers move and cast their inputs again inside `forward`, which would undo `keep=["lengths"]` and break some
types. But they look only inside containers that they know. So a hook before the wrapper *packs* the batch in a plain
object, and a hook after it *unpacks* it. An empty tensor, the *probe*, travels in the open beside it. If that arrives
with another dtype, the wrapper casts, and unpacking does the same, subject to the rules.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from batchmove._core.inspect import places_in, tensors_in
from batchmove._core.walk import Walk
from batchmove._mover import Mover, move_rules, mover_for, options_of, routes_of
from batchmove.lightning._run import Run
from batchmove.lightning._transfer import Transfer

Call = tuple[tuple[Any, ...], dict[str, Any]]
Hook = Callable[[tuple[Any, ...], dict[str, Any]], Call]

_PACKED = object()  # the first argument of a packed call. The second is the probe.
_PROBE_DTYPE = torch.float64  # no wrapper casts to it
_NO_BATCH = (type(None), int, float, str, Iterator)  # what a step takes besides: indices, and `dataloader_iter`


def attach(run: Run, transfer: Transfer) -> None:
    def guard() -> None:
        wrapper, fsdp = run.trainer.strategy.model, sys.modules.get("torch.distributed.fsdp")
        sharded = [] if fsdp is None else _sharded_modules(run.module, fsdp)
        if wrapper is run.module and not sharded:
            return
        carrier = _Carrier(run)
        may_cast = not isinstance(wrapper, nn.parallel.DistributedDataParallel) or wrapper.mixed_precision is not None
        if sharded or (may_cast and run.has_transfer_hooks()):
            transfer.ruled = carrier.ruled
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


def _guard_step(run: Run, carrier: "_Carrier") -> None:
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


def _guard_sharded(run: Run, carrier: "_Carrier", module: Any, fsdp: ModuleType) -> None:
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


class _Hidden:
    """No wrapper opens this."""

    def __init__(self, value: Any, is_batch: bool) -> None:
        self.value, self.is_batch = value, is_batch


class _Record(_Hidden):
    """One that the step built around a ruled tensor. It leads a list of its activations, which FSDP must see."""

    def __init__(self, value: Any, activations: list[torch.Tensor]) -> None:
        super().__init__(value, is_batch=False)
        self.activations = activations


class _Carrier:
    """Packs a call's arguments before a wrapper, and unpacks them after it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._probe = torch.empty(0, dtype=_PROBE_DTYPE, device=run.trainer.strategy.root_device)
        self._hooks_add_tensors = run.has_transfer_hooks()
        self.ruled = WeakIdKeyDictionary()
        """The tensors that have a rule. A hook or the step may put one where its pattern no longer fits."""

    def pack_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """For a wrapper around the whole step, whose arguments are the batch and its indices."""
        return self._pack(args, kwargs, lambda value: value if isinstance(value, _NO_BATCH) else _Hidden(value, True))

    def pack_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """For a module that the step calls. Only what comes from the batch is hidden: FSDP must see activations."""
        batch = None if self._run.step is None else self._run.step.batch
        hidden = []

        def hide(value: Any) -> Any:
            if isinstance(value, _NO_BATCH):
                return value
            if self._belongs_to(batch, value):
                hidden.append(_Hidden(value, value is batch))
                return hidden[-1]
            tensors = self._tensors_in(value) if _is_record(value) else []
            if any(tensor in self.ruled for tensor in tensors):
                hidden.append(record := _Record(value, [tensor for tensor in tensors if tensor.requires_grad]))
                return [record, *record.activations]
            return _map_members(hide, value)

        packed = self._pack(args, kwargs, hide)
        return packed if hidden else (args, kwargs)

    def _belongs_to(self, batch: Any, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value in self.ruled
        if value is batch or type(value) in (tuple, list, dict):
            return value is batch
        places = places_in(batch, routes_of(self._run.mover()), enter=lambda place: len(place.path) < 3)
        return any(place.obj is value for place in places)

    def _tensors_in(self, value: Any) -> list[torch.Tensor]:
        return [place.obj for place in tensors_in(value, routes_of(self._run.mover()))]

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any], hide: Callable[[Any], Any]) -> Call:
        return (_PACKED, self._probe, *map(hide, args)), {name: hide(value) for name, value in kwargs.items()}

    def unpack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not args or args[0] is not _PACKED:
            return args, kwargs
        dtype = args[1].dtype
        is_cast_already = dtype is self._run.dtype and not self._hooks_add_tensors
        is_done = dtype is _PROBE_DTYPE or is_cast_already

        def reveal(value: Any) -> Any:
            if type(value) is list and value and isinstance(value[0], _Record):
                value = self._refilled(*value)
            if not isinstance(value, _Hidden):
                return _map_members(reveal, value)
            if is_done:
                return value.value
            mover = self._run.mover(dtype=dtype) if value.is_batch else self._for_parts(dtype)
            rules = move_rules(mover)
            return Walk(rules.routes.opening, self._cast).run(value.value, rules.rule)

        return tuple(map(reveal, args[2:])), {name: reveal(value) for name, value in kwargs.items()}

    def _refilled(self, record: _Record, *activations: torch.Tensor) -> _Hidden:
        """The record, with what the wrapper has made of its activations."""
        new: Any = {id(old): tensor for old, tensor in zip(record.activations, activations, strict=True)}
        walk = Walk(routes_of(self._run.mover()).opening, lambda old, dtype=None: new.get(id(old), old))
        return _Hidden(walk.run(record.value, None), is_batch=False)

    def _for_parts(self, dtype: torch.dtype) -> Mover:
        """Patterns start at the batch, so they do not fit a part. Its ruled tensors are known by identity."""
        return mover_for({"dtype": dtype, "registry": options_of(self._run.mover())["registry"]})

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return tensor if dtype is None or tensor in self.ruled else tensor.to(dtype)


def _is_record(value: Any) -> bool:
    """Whether FSDP opens it though `_map_members` does not, as with `dataclasses.replace(batch, x=noisy)`."""
    is_container = isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(value)
    return is_container and type(value) not in (tuple, list, dict)


def _map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """For the containers that a step builds in a call, as in `self.encoder((batch.ids, batch.lengths))`."""
    if type(value) is dict:
        return {key: function(member) for key, member in value.items()}
    return type(value)(map(function, value)) if type(value) in (tuple, list) else value
