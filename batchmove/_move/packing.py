"""Which tensors may share one buffer on their way to a device: those that are nothing but their bytes."""

import torch

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def is_packable(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but a dtype, a shape and values in host memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and not tensor.requires_grad
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )
