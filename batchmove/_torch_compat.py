"""Every private name of torch's that we rely on. tests/test_torch_compat.py checks each of them."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

PRE_FORWARD = "_pre_forward"
"""The method of DistributedDataParallel that moves the inputs."""

COLLATE_FUNCTIONS: dict[Any, Callable[..., Any]] = default_collate_fn_map
"""What `default_collate` does with each type."""

copy_each = torch._foreach_copy_


def is_transformed() -> bool:
    """Whether tensors may carry more than their values, as under `vmap` and forward-mode autodiff."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def pytree_node(cls: type) -> Any:
    """The class's registration with torch's pytree, or `None`."""
    return _pytree.SUPPORTED_NODES.get(cls)


def shared_storage(nbytes: int) -> torch.UntypedStorage:
    """Allocated in shared memory at once: `share_memory_()` would copy it there."""
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared(nbytes)
    return storage


def calling_fetcher() -> Any:
    """The part of a DataLoader that called our caller, or `None`. It has `dataset` and `auto_collation`."""
    caller = sys._getframe(2).f_locals.get("self")
    return caller if type(caller).__module__ == "torch.utils.data._utils.fetch" else None


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


BATCH_SHAPE = "_batch_shape"
"""The attribute in which a distribution stores its `batch_shape`."""


def event_axes_of_parameter(distribution: torch.distributions.Distribution, attribute: str) -> int | None:
    """How many axes at the end of a parameter belong to one draw: 2 for a covariance. `None` if it is not known."""
    if attribute in ("_capacitance_tril", "scale_tril", "covariance_matrix", "precision_matrix"):
        return 2
    try:
        constraint = distribution.arg_constraints.get(attribute.removeprefix("_unbroadcasted_"))
        return None if constraint is None else int(constraint.event_dim)
    except NotImplementedError:
        return None


def without_cache(transform: torch.distributions.Transform) -> torch.distributions.Transform:
    """A copy that has forgotten its last input and output, and the inverse that points back at the original."""
    new = copy.copy(transform)
    if not isinstance(transform, torch.distributions.transforms._InverseTransform):
        new._inv = None
    else:
        new._inv = transform._inv
    if new._cache_size:
        new._cached_x_y = None, None
    return new
