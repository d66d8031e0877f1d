"""Filling each of a graph's inputs with a copy of its own would cost much of the time that the graph saves.

So `FixedTensors` lie side by side in one device buffer, and a batch reaches them in one copy from a pinned buffer.

The life of each buffer:

- The device buffer lasts as long as any of the tensors. Each has a storage of its own over a part of it.
- There are `_TURNS` pinned buffers, used in turn. Each has an event that follows the copy from it, and is not
  written again until that has passed. So the host waits only if it is that many batches ahead.
- A source is no longer needed once `fill` returns.
"""

import collections
import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from batchmove import _torch_compat
from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import Path, type_name
from batchmove._move import pinned
from batchmove._move.devices import Target
from batchmove._move.pinned import Mark, wait
from batchmove._static_batch.outline import FixedSlot, refuse, refuse_two

_TURNS = 3
_ALIGN = 256  # as the device's own allocations are, which cuBLAS and compiled kernels count on

_form = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")


@dataclass
class _PinnedTurn:
    buffer: torch.Tensor
    views: list[torch.Tensor]
    copied: Mark | None = None


class FixedTensors:
    def __init__(self, slots: Sequence[FixedSlot], target: Target) -> None:
        for slot in slots:
            _check_kind(slot.path, slot.tensor)
        self._paths = [slot.path for slot in slots]
        self._classes = [type(slot.tensor) for slot in slots]
        self._forms = [(slot.tensor.shape, slot.tensor.dtype, True, False) for slot in slots]
        firsts: dict[tuple[int, torch.dtype], int] = {}
        self._first = [firsts.setdefault((id(slot.tensor), slot.dtype), n) for n, slot in enumerate(slots)]
        """For each slot, the first that holds the same tensor."""
        self._distinct = list(firsts.values())
        self._turns: collections.deque[_PinnedTurn] = collections.deque()
        with torch.inference_mode(False):
            templates = [_template(slots[index]) for index in self._distinct]
            made = self._allocate(templates, target)
            by_slot = {n: _as_class(new, self._classes[n]) for n, new in zip(self._distinct, made, strict=True)}
            self._plain = [tensor.detach() for tensor in made]
            """The same memory and version counters. They are never handed out, so they keep their shapes."""
        self._handed_out = list(by_slot.values())
        self._note_layouts()
        self._addresses = {fixed.data_ptr() for fixed in self._plain}
        self.tensors = [by_slot[first] for first in self._first]
        """The tensor for each slot."""
        are_distinct_and_plain = len(firsts) == len(slots) and set(self._classes) <= {torch.Tensor}
        self._is_simple = bool(self._turns) and are_distinct_and_plain

    def _allocate(self, templates: list[torch.Tensor], target: Target) -> list[torch.Tensor]:
        sizes = [(template.nbytes + _ALIGN - 1) & -_ALIGN for template in templates]
        if not target.streams or not sum(sizes):
            return [torch.empty_like(template, device=target.device) for template in templates]
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=target.device)
        self._stream = torch.accelerator.current_stream(self._buffer.device)
        offsets = list(itertools.accumulate(sizes, initial=0))[:-1]
        for _ in range(_TURNS):
            host = pinned.empty(sum(sizes), self._buffer.device)
            self._turns.append(_PinnedTurn(host, _parts(host, offsets, templates)))
        return _parts(self._buffer, offsets, templates)

    def fill(self, found: list[Any]) -> None:
        """Copy what a batch has in each slot, on the caller's stream. If that does not fit, nothing is changed."""
        if not (self._is_simple and self._try_from_host(found)):
            self._check(found)
            self._from_anywhere([found[index].as_subclass(torch.Tensor) for index in self._distinct])
            for fixed, source in zip(self.tensors, found, strict=True):
                if type(fixed) is not torch.Tensor:
                    fixed.__dict__ = dict(vars(source))  # such as the canvas size of bounding boxes
        if not self._have_layouts(*self._handed_out) or self._addresses_now() != self._noted_addresses:
            self._restore_shapes()
        for leaf in self._leaves:
            if leaf.grad is not None:  # it is the last batch's, and the next would be added to it
                leaf.grad = None
        # So that autograd refuses a backward pass which needs the values that have just been overwritten.
        torch.autograd.graph.increment_version(self._plain)

    def _note_layouts(self) -> None:
        """So that each load can tell cheaply whether a step has reshaped a tensor."""
        self._have_layouts = _torch_compat.layout_check(self._handed_out)
        self._noted_addresses = self._addresses_now()
        self._leaves = [tensor for tensor in self._handed_out if tensor.is_leaf]

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._handed_out))

    def _restore_shapes(self) -> None:
        """Undo what a step has done with `unsqueeze_`, `t_`, `set_` and the like."""
        for handed_out, plain in zip(self._handed_out, self._plain, strict=True):
            if _placement(handed_out) != _placement(plain):
                handed_out.data = plain
        self._note_layouts()

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """If the block raises, the tensors get back the values that they have now."""
        if self._turns:
            self._follow_caller()
        saved = [plain.clone() for plain in self._plain]
        try:
            yield
        except Exception:
            for plain, values in zip(self._plain, saved, strict=True):
                plain.copy_(values)
            raise

    def _try_from_host(self, found: list[Any]) -> bool:
        """The quick way, for plain host tensors that fit. Whatever fails here is left to `_check`, which says why."""
        try:
            if fits := list(map(type, found)) == self._classes and list(map(_form, found)) == self._forms:
                self._from_host(found, None)
        except RuntimeError:  # a nested tensor has no shape, and a sparse one cannot be written to the pinned buffer
            return False
        return fits

    def _check(self, found: list[Any]) -> None:
        for path, new, cls, form, first in zip(
            self._paths, found, self._classes, self._forms, self._first, strict=True
        ):
            if type(new) is not cls:
                refuse(path, f"is a {type_name(new)}, but the example's is a {cls.__name__}")
            _check_kind(path, new)
            if new.shape != form[0]:
                refuse(path, f"has the shape {tuple(new.shape)}, but the example's has {tuple(form[0])}")
            if new.dtype is not form[1]:
                refuse(path, f"is {new.dtype}, but the example's is {form[1]}")
            if new.is_meta and not self.tensors[first].is_meta:
                refuse(path, "is on the meta device, so it has no values", "Give it a real tensor")
            if new is not found[first]:
                refuse_two(path, self._paths[first], "tensors", "clone")

    def _from_anywhere(self, sources: list[torch.Tensor]) -> None:
        """A source may be on the device, and may even be one of our tensors, which this load overwrites."""
        if self._turns:
            self._follow_caller()
        sources = [s.clone() if s.untyped_storage().data_ptr() in self._addresses else s for s in sources]
        is_staged = [source.is_cpu and bool(self._turns) for source in sources]
        if any(is_staged):
            self._from_host(sources, is_staged)
        for fixed, source, staged in zip(self._plain, sources, is_staged, strict=True):
            if not staged:
                fixed.copy_(source, bool(self._turns))

    def _from_host(self, sources: list[torch.Tensor], wanted: list[bool] | None) -> None:
        self._follow_caller()
        turn = self._turns[0]
        if turn.copied is not None:
            turn.copied.wait_on_host()
        views = turn.views
        if wanted is not None:
            views, sources = list(itertools.compress(views, wanted)), list(itertools.compress(sources, wanted))
        with _torch_compat.below_autograd():
            _torch_compat.copy_each(views, sources)
            _torch_compat.copy_each([self._buffer], [turn.buffer], True)
        turn.copied = Mark(self._stream)
        self._turns.rotate(-1)

    def _follow_caller(self) -> None:
        """On a new stream, first wait for whatever the old one does with the tensors."""
        stream = torch.accelerator.current_stream(self._stream.device_index)
        if _torch_compat.is_capturing(stream):
            raise BatchMoveError("a graph cannot capture StaticBatch.load. Call it before the capture and each replay.")
        if stream != self._stream:
            wait(stream, self._stream)
            self._buffer.record_stream(stream)
            self._stream = stream


def _check_kind(path: Path, tensor: torch.Tensor) -> None:
    wraps_others = _torch_compat.is_wrapper(tensor) or any(isinstance(v, torch.Tensor) for v in vars(tensor).values())
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if wraps_others or tensor.is_quantized or not is_dense:
        refuse(path, "is not a plain dense tensor, so it cannot have a fixed address", "Make it one")
    if tensor.requires_grad:
        refuse(path, "needs gradients, which cannot flow back through a fixed tensor", "Detach it")


def _placement(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _template(slot: FixedSlot) -> torch.Tensor:
    """Memory that is never touched, with the shape and the strides that `Tensor.to` would give."""
    return torch.empty_like(slot.tensor.as_subclass(torch.Tensor), dtype=slot.dtype, device="cpu")


def _as_class(tensor: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    return tensor if cls is torch.Tensor else tensor.as_subclass(cls)


def _parts(buffer: torch.Tensor, offsets: list[int], templates: list[torch.Tensor]) -> list[torch.Tensor]:
    """Not views: those would share a version counter, and `torch.save` refuses views of several dtypes."""
    storage = buffer.untyped_storage()
    return [
        buffer.new_empty(0, dtype=like.dtype).set_(storage[start : start + like.nbytes], 0, like.shape, like.stride())
        if like.numel()
        else torch.empty_like(like, device=buffer.device)
        for start, like in zip(offsets, templates, strict=True)
    ]
