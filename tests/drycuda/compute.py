"""Import this under drycuda to get right values from every operator: its CPU kernel runs on the same memory."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests import drycuda

# What allocates, copies or only changes metadata stays with the CUDA backend.
_LEFT_TO_CUDA = {
    "empty", "empty_strided", "resize_", "set_", "is_set_to", "view", "as_strided", "_reshape_alias", "unfold",
    "view_as_real", "view_as_complex", "record_stream", "_local_scalar_dense", "_efficientzerotensor",
    "copy_", "_foreach_copy_", "_foreach_clone", "clone",
}  # fmt: skip
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_library = torch.library.Library("aten", "IMPL")
_one_copy_at_a_time = threading.RLock()


def _on_host(value: Any) -> Any:
    """The same memory, as a CPU tensor."""
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    stored = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(stored.data_ptr(), torch.device("cpu"), stored.nbytes())
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def _device_of(name: str, arguments: Any) -> torch.device:
    """The one device of the arguments. As in CUDA, only scalars and indices may be on the host."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    found = list(dict.fromkeys(t.device for t in tensors if t.is_cuda or (t.dim() and name not in _TAKE_HOST_INDICES)))
    if len(found) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {found[0]} and {found[1]}!"
        )
    return found[0]


def _on_device(value: Any, device: torch.device) -> Any:
    """A copy on the device, made behind the runtime's back so that it is not counted."""
    if not isinstance(value, torch.Tensor):
        return value
    placed = torch.empty_like(value, device=device)
    _on_host(placed).copy_(value)
    return placed


def _fill(targets: Any, values: Any) -> None:
    for target, value in zip(tree_leaves(targets), tree_leaves(values), strict=True):
        if target.shape != value.shape:
            target.resize_(value.shape)
        _on_host(target).copy_(value)


def _by_cpu(name: str, op: Any) -> Callable[..., Any]:
    """A CUDA kernel for `op` that runs the CPU one."""
    schema = op._schema
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    returns_an_argument = bool(schema.returns) and schema.returns[0].alias_info is not None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        device = _device_of(name, (args, kwargs))
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        for out in outs:  # it may need resizing, which borrowed memory cannot do
            host_kwargs[out] = tree_map(torch.empty_like, host_kwargs[out])
        result = op(*host_args, **host_kwargs)
        for out in outs:
            _fill(kwargs[out], host_kwargs[out])
        if not returns_an_argument:
            return tree_map(lambda value: _on_device(value, device), result)
        written = [kwargs[out] for out in outs] or [args[0]]
        return written[0] if len(written) == 1 else tuple(written)

    return kernel


def _repair_after(op: Any, real: Callable[..., Any], repair: Callable[..., Any]) -> None:
    """Have `op` run the backend's own code, so that its calls are counted, and then do any skipped kernel's work."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _one_copy_at_a_time:
            before = drycuda.stats()["kernels_skipped"]
            result = real(keys, *args, **kwargs)
            if drycuda.stats()["kernels_skipped"] != before:
                repair(*tree_map(_on_host, (result, *args[:2])))
        return result

    _library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _broadcast_without_nccl(tensors: Any, devices: Any, buffer_size: int = 0) -> list[list[torch.Tensor]]:
    return [[tensor.detach().to(device) for tensor in tensors] for device in devices]


def _replace_kernels() -> None:
    has_kernel, aten = torch._C._dispatch_has_kernel_for_dispatch_key, torch.ops.aten
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        on_cpu = has_kernel(full_name, "CPU") or has_kernel(full_name, "CompositeExplicitAutograd")
        if space == "aten" and name not in _LEFT_TO_CUDA and on_cpu and has_kernel(full_name, "CUDA"):
            op = getattr(getattr(aten, name), overload or "default")
            _library.impl(op, _by_cpu(name, op), "CUDA", allow_override=True)


def _repair_copies() -> None:
    copy, cpu = torch.ops.aten.copy_.default, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def real_copy(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return copy.redispatch(cpu, *args, **kwargs)  # all backends share one kernel, which looks at the devices

    _repair_after(copy, real_copy, lambda _, target, source: target.copy_(source))
    if not hasattr(torch.library, "get_kernel"):
        torch._foreach_copy_ = functools.partial(_copy_each_alone_if_skipped, torch._foreach_copy_)
        return
    repairs = {
        "_foreach_copy_": lambda _, targets, sources: torch._foreach_copy_(targets, sources),
        "_foreach_clone": lambda results, sources: torch._foreach_copy_(results, sources),
    }
    for name, repair in repairs.items():
        if hasattr(torch.ops.aten, name):
            op = getattr(torch.ops.aten, name).default
            _repair_after(op, torch.library.get_kernel(op, "CUDA").call_boxed, repair)


def _copy_each_alone_if_skipped(real: Callable[..., Any], targets: Any, sources: Any, *args: Any) -> Any:
    """For torch 2.8, which cannot give back a kernel that we replace."""
    before = drycuda.stats()["kernels_skipped"]
    result = real(targets, sources, *args)
    if drycuda.stats()["kernels_skipped"] != before:
        real(*tree_map(_on_host, (targets, sources)))
    return result


def _gru_cell(from_input: Any, from_state: Any, state: Any, input_bias: Any = None, state_bias: Any = None) -> Any:
    """CUDA's fused cell has no CPU kernel to borrow. Its second result is only for its own backward."""
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    inputs, states = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, update = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    return torch.lerp((inputs[2] + reset * states[2]).tanh(), state, update), state.new_empty(0)


def _gloo_for_nccl(start: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    """In place of NCCL, a backend that refuses host tensors as NCCL does."""
    both = "cpu:gloo,cuda:gloo"  # beside plain "gloo", torch 2.8's DeviceMesh would start NCCL
    if backend == "gloo":
        kwargs.pop("device_id", None)  # with one, it would try to split the group, which gloo cannot do
    start({"nccl": "cuda:gloo", "gloo": both, None: both}.get(backend, backend), *args, **kwargs)


def _avoid_nvidia_libraries() -> None:
    torch.distributed.init_process_group = functools.partial(_gloo_for_nccl, torch.distributed.init_process_group)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.nn.parallel.comm.broadcast_coalesced = _broadcast_without_nccl
    torch.backends.cudnn.enabled = False
    for key in ("CUDA", "AutogradCUDA"):
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key, allow_override=True)
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)


if not drycuda.is_loaded():
    raise ImportError("This process is not on drycuda. Start it with `python -m tests.drycuda ARGS...`.")
with warnings.catch_warnings(action="ignore"):  # torch warns about overridden kernels
    _replace_kernels()
    _repair_copies()
    _avoid_nvidia_libraries()
