"""torch may rename its private names in any release, so all those that we rely on are used only here.

tests/test_torch_compat.py checks each of them.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

F = TypeVar("F", bound=Callable[..., Any])

PRE_FORWARD = "_pre_forward"
"""The method of DistributedDataParallel that moves the inputs."""

MAKE_ITERATOR = "_get_iterator"
"""The method of a DataLoader that makes an iterator, which takes the loader's `collate_fn` at that moment."""

LOAD_NEXT_BATCH, BATCHES_GIVEN = "_next_data", "_num_yielded"
"""That iterator's method which gives what the `collate_fn` returned, and its count of the batches before that one."""

COLLATE_FUNCTIONS: dict[Any, Callable[..., Any]] = default_collate_fn_map
"""What `default_collate` does with each type."""

pin_as_dataloader: Callable[[Any], Any] = pin_memory
"""What `pin_memory=True` does to a batch."""

copy_each = torch._foreach_copy_
"""`copy_each(targets, sources)`. On CUDA it is one kernel, if all have one dtype and each pair has equal strides."""

flatten = torch._C._nn.flatten_dense_tensors
"""`flatten(tensors)`: all their values, row by row, in one tensor of one dimension."""

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
"""A context in which a view records nothing for autograd, which halves its cost."""

views_like = torch._C._nn.unflatten_dense_tensors
"""`views_like(flat, tensors)`: consecutive contiguous views of `flat`, with the shapes of `tensors`."""

is_profiling = torch._C._autograd._profiler_enabled


def _clone_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    clones = list(map(torch.empty_like, tensors))
    copy_each(clones, list(tensors))
    return clones


clone_each: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]] = getattr(torch, "_foreach_clone", _clone_each)
"""As `copy_each`, into new tensors. Older releases of torch lack the operator."""


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick function that says whether tensors have the shapes, strides, dtypes and flags that these do."""
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def collectives_so_far() -> int:
    """A number that grows with each collective in the default process group. It is 0 if the backend has none."""
    group: Any = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def settle_buckets(ddp: Any) -> None:
    """Have a DistributedDataParallel group its gradients for good now, and not after its first step. All ranks must."""
    ddp.reducer._push_all_rebuilt_params()
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()


def is_capturing(stream: torch.Stream) -> bool:
    """Whether a graph is being captured on `stream`, which is its device's current one."""
    if hasattr(stream, "is_capturing"):
        return bool(stream.is_capturing())
    with torch.accelerator.device_index(stream.device_index):  # older releases of torch
        return stream.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_traced() -> bool:
    """Whether operators are being recorded or reinterpreted: by a tracer, fake tensors, `vmap` or forward-mode AD."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or (torch._C._len_torch_dispatch_stack() and _has_tracing_mode())
    )


def _has_tracing_mode() -> bool:
    """Any dispatch mode of this thread counts, but for the stream sanitizer, which must check what really runs."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ != "torch.cuda._sanitizer" for mode in modes)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that computes in its own way, and may keep its values in other tensors."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def hidden_from_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, but without importing Dynamo, which takes seconds, or adding to each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # a compiled caller then calls it, and does not inline it
    return function


def pytree_node(cls: type) -> Any:
    """The class's registration with torch's pytree, or `None`."""
    return _pytree.SUPPORTED_NODES.get(cls)


def shared_storage(nbytes: int) -> torch.UntypedStorage:
    """Allocated in shared memory at once: `share_memory_()` would copy it there.

    It is taken from a tensor so that attributes set on it last. On torch 2.8 the first object is not the one that a
    tensor gives back.
    """
    storage = torch.UntypedStorage._new_shared(nbytes)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).untyped_storage()


def is_in_shared_memory(storage: torch.UntypedStorage) -> bool:
    """`is_shared()` is also true of a file that `from_file` has mapped, which torch cannot send."""
    if not storage.is_shared():
        return False
    try:
        return bool(storage._get_shared_fd() >= 0)  # type: ignore[attr-defined]
    except RuntimeError:  # under the sharing strategy "file_system", it goes by a name
        return True


def is_in_use(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor, or an array that was made from one, still uses `storage`."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


WorkerFailure: Any = torch._utils.ExceptionWrapper
"""What a worker sends in place of a batch. The DataLoader raises its `exc_type` when that batch's turn comes."""


def writes_to(tensor: torch.Tensor) -> object:
    """A value that changes with each in-place operation on the tensor or a view of it. Inference mode counts none."""
    return object() if tensor.is_inference() else tensor._version


class CollateCall(NamedTuple):
    """What the DataLoader that calls a collate function does."""

    is_batched: bool
    """`False` with `batch_size=None`."""
    is_in_this_process: bool
    """Whether it has no workers. It may still run inside one, for another loader's dataset."""


def collate_call() -> CollateCall | None:
    """For the collate function that calls this. `None` if it was not a DataLoader that called that."""
    frame = sys._getframe(2)
    fetcher = frame.f_locals.get("self")
    if type(fetcher).__module__ != "torch.utils.data._utils.fetch":
        return None
    return CollateCall(fetcher.auto_collation, sys._getframe(3).f_code.co_name == LOAD_NEXT_BATCH)  # type: ignore[union-attr]


def show_as_workers_dataset(dataset: Any) -> None:
    """Have `get_worker_info().dataset` give this one, while the worker goes on loading from its own."""
    worker: Any = torch.utils.data.get_worker_info()
    object.__setattr__(worker, "dataset", dataset)  # it is frozen


WORKERS = "_iterator"
"""The attribute in which a DataLoader keeps its persistent workers. They end when it is set to `None`."""


def batches_received(iterator: object) -> int | None:
    """How many batches or errors a DataLoader's iterator has taken from its workers. `None` if it has no workers."""
    return getattr(iterator, "_rcvd_idx", None)


def iterator_of_dataset(iterator: object) -> Any:
    """What a DataLoader's iterator draws from, if it reads an `IterableDataset` without workers; or else `None`."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", None)


def rendezvous_store() -> Any:
    """The store through which the ranks found each other. A process group gives it publicly only after torch 2.8."""
    return torch.distributed.distributed_c10d._get_default_store()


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
