"""Lay many tensors out in one byte buffer.

One copy of one buffer costs less than a copy of each of many small tensors. `plan` gives each tensor an aligned offset,
and `write` puts its values there.
"""

import ctypes
from collections.abc import Sequence

import torch

ALIGN = 16  # enough for every dtype, and for vectorised copy kernels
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


def plan(templates: Sequence[torch.Tensor]) -> tuple[list[int], int]:
    """The byte offset of each tensor, and the size of the buffer."""
    offsets, end = [], 0
    for template in templates:
        offsets.append(end)
        end += (template.nbytes + ALIGN - 1) & -ALIGN
    return offsets, end


def write(
    buffer: torch.Tensor, offsets: Sequence[int], sources: Sequence[torch.Tensor], templates: Sequence[torch.Tensor]
) -> None:
    """Copy host tensors into a host buffer, each with the dtype and the (dense) strides of its template."""
    base = buffer.data_ptr()
    for offset, source, template in zip(offsets, sources, templates, strict=True):
        address = source.data_ptr()
        same = source.dtype is template.dtype and source.stride() == template.stride()
        if address and same and not source.is_conj() and not source.is_neg():
            ctypes.memmove(base + offset, address, template.nbytes)  # a quarter of the cost of a view and copy_
        else:
            _view(buffer.view(template.dtype), offset, template).copy_(source)


def read_on_host(buffer: torch.Tensor, offsets: Sequence[int], results: Sequence[torch.Tensor]) -> None:
    """Fill dense host tensors from a host buffer."""
    base = buffer.data_ptr()
    for offset, result in zip(offsets, results, strict=True):
        ctypes.memmove(result.data_ptr(), base + offset, result.nbytes)


def _view(typed: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    return typed.as_strided(like.shape, like.stride(), offset // like.itemsize)
