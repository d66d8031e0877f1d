"""`explain`: name the tensor behind a device error, and the cure.

torch says "Expected all tensors to be on the same device", but not which tensor is the odd one. It may be in the batch,
among the model's weights, in an attribute that `model.to()` does not know, or be made during the call. Each has its own
cure. So when such an error passes, all those places are searched, and what is found becomes a note on the exception.
"""

import collections
import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from batchmove._core.errors import UsageError
from batchmove._core.inspect import Place, places_in, tensors_in
from batchmove._core.paths import as_pattern, dotted, show, some, type_name, without_data
from batchmove._core.routes import Kind
from batchmove._diagnostics.describe import describe_without_content
from batchmove._mover import PLAIN, Mover, move_rules, routes_of
from batchmove._pickles import public

_DEVICE_ERROR = re.compile(
    r"same device|expected device|is on \S+, different from|Input type \(.*\) and (weight|bias) type|"
    r"should be either on cpu|has not been allocated on MPS|Expected a '\w+' device type|Expected all tensors",
    re.IGNORECASE,
)
_REGISTERED = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module holds what its `.to()` moves."""
_LONGEST_ATTRIBUTE, _DEEPEST_ATTRIBUTE = 1000, 16
"""A model's containers are searched up to this many items and levels. A larger one is a vocabulary or the like."""

# A note for each place where the odd tensor can be.
_UNMOVED_MODEL = (
    "the model is still on {found}, while its input is on {wanted}. Call model.to('{wanted}') first. "
    "Lightning moves the model only after setup(), so run it in on_fit_start or later."
)
_LATE_LAYER = "in the model, {found}, and the rest on {wanted}. Create layers before model.to(), or call it again."
_PLAIN_ATTRIBUTE = (
    "in the model, {found}, not {wanted}: model.to() does not move a plain tensor attribute. "
    "Make it a buffer, with self.register_buffer(name, tensor)."
)
_HIDDEN_LAYER = (
    "in the model, {found}, not {wanted}: model.to() does not see layers in a Python list or dict. "
    "Hold them in an nn.ModuleList or nn.ModuleDict."
)
_UNMOVED_INPUT = (
    "in the batch, {found}, not {wanted}. "
    "Move the whole batch with batchmove.move(batch, '{wanted}'); under Lightning, add BatchMoveMixin."
)
_KEPT_INPUT = (
    "in the batch, {found}, because a keep rule leaves it there. If the model computes with it, remove the rule."
)


@public
@contextlib.contextmanager
def explain(batch: Any, module: nn.Module | None = None) -> Iterator[None]:
    """Add a note to a torch error raised in the block: which tensors are on the odd device, and the cure.

    The exception keeps its type. The note ends with the paths, types and shapes in the batch. It holds no sample's
    content, since tracebacks end up in logs: `describe` shows that.

    Args:
        batch: The batch as the block uses it, so after any move.
        module: The model. Its weights and attributes are searched too, and its `batch_mover` gives the `keep` rules.

    Returns:
        A context manager. It does no work unless the block raises a `RuntimeError` or an `IndexError`.

    Raises:
        BatchMoveError: On entering the block, if `module` is not a `torch.nn.Module`.
    """
    if module is not None and not isinstance(module, nn.Module):
        raise UsageError(f"explain takes the batch and then the torch.nn.Module, not a {type_name(module)}.")
    try:
        yield
    except (RuntimeError, IndexError) as error:
        mover = getattr(module, "batch_mover", None)
        for line in diagnose(error, batch, module, mover if isinstance(mover, Mover) else PLAIN):
            error.add_note(line)
        raise


def diagnose(error: BaseException, batch: Any, module: nn.Module | None, mover: Mover) -> list[str]:
    """The notes for an error. A fault of ours becomes a note too, and never hides the real error."""
    notes = []
    try:
        if "'lengths' argument should be" in str(error):
            notes += _notes_on_lengths(error, batch, mover)
        elif _DEVICE_ERROR.search(str(error)):
            notes += _notes_on_devices(batch, module, mover)
        notes = [f"batchmove: {note}" for note in notes]
        notes.append(f"batchmove: the batch is\n{describe_without_content(batch, mover)}")
    except Exception as failure:
        notes.append(f"batchmove: could not look into the batch ({type_name(failure)}).")
    return notes


def _inputs(batch: Any, mover: Mover) -> list[Place]:
    """The batch's tensors, with paths that are fit for a note."""
    places = tensors_in(batch, routes_of(mover), move_rules(mover).rule)
    return [place._replace(path=without_data(place.path)) for place in places]


def _notes_on_lengths(error: BaseException, batch: Any, mover: Mover) -> list[str]:
    places = [p for p in _inputs(batch, mover) if p.obj.ndim == 1 and not p.obj.is_cpu]
    # The frame of `pack_padded_sequence` is in the traceback, and has the tensor under this name.
    passed = {id(frame.f_locals.get("lengths")) for frame, _ in traceback.walk_tb(error.__traceback__)}
    integers = [place for place in places if not place.obj.is_floating_point()]
    # If a copy was passed, go by the name: torchtext gives `(tokens, lengths)`, and others say "len".
    named = [place for place in integers if place.path[-1:] == (1,) or "len" in dotted(place.path[-1:])]
    found = [place for place in places if id(place.obj) in passed] or named
    if not found:
        return ["the sequence lengths must be on the host. Pass lengths.cpu(), or keep them there with a keep rule."]
    rule = ", ".join(dict.fromkeys(as_pattern(place.path) for place in found))
    return [
        f"the sequence lengths in {some([show(place.path) for place in found])} are on {found[0].obj.device}, but "
        f"packing needs them on the host. Leave them there with keep=[{rule}]; under Lightning, "
        f"batch_mover = batchmove.Mover(keep=[{rule}])."
    ]


def _main_device(tensors: list[torch.Tensor]) -> torch.device | None:
    """Where most of the tensors are, taking any accelerator over the CPU."""
    counts = collections.Counter(tensor.device for tensor in tensors)
    return max(counts, key=lambda device: (device.type != "cpu", counts[device]), default=None)


def _strays(note: str, named: list[tuple[str, torch.Tensor]], wanted: torch.device) -> list[str]:
    """The `note` for each other device than `wanted`, with a phrase such as "'a', 'b' are on cpu" as its `{found}`."""
    groups = collections.defaultdict(list)
    for name, tensor in named:
        is_host_scalar = tensor.is_cpu and tensor.ndim == 0  # which mixes with any device
        if tensor.device != wanted and not is_host_scalar:
            groups[tensor.device].append(name)
    phrases = (f"{some(names)} {'is' if len(names) == 1 else 'are'} on {device}" for device, names in groups.items())
    return [note.format(found=phrase, wanted=wanted) for phrase in phrases]


def _notes_on_devices(batch: Any, module: nn.Module | None, mover: Mover) -> list[str]:
    inputs = _inputs(batch, mover)
    weights = [] if module is None else [*module.named_parameters(), *module.named_buffers()]
    model_device = _main_device([tensor for _, tensor in weights])
    input_device = _main_device([place.obj for place in inputs])
    # A model on an accelerator is where it is meant to be. One on the CPU may just not have been moved yet.
    is_model_placed = model_device is not None and model_device.type != "cpu"
    wanted = model_device if is_model_placed or input_device is None else input_device
    if wanted is None:
        return []
    notes = []
    if model_device not in (None, wanted):
        notes.append(_UNMOVED_MODEL.format(found=model_device, wanted=wanted))
    elif module is not None:
        notes += _strays(_LATE_LAYER, [(show(tuple(name.split("."))), tensor) for name, tensor in weights], wanted)
        notes += _unregistered(module, wanted)
    notes += _strays(_UNMOVED_INPUT, [(show(place.path), place.obj) for place in inputs if not place.kept], wanted)
    notes += _strays(_KEPT_INPUT, [(show(place.path), place.obj) for place in inputs if place.kept], wanted)
    return notes or [_made_in_the_call(wanted, bool(weights), module is not None)]


def _made_in_the_call(wanted: torch.device, has_weights: bool, has_module: bool) -> str:
    checked = "the batch and the model are" if has_weights else "the batch is"
    unchecked = "" if has_module else "belongs to the model (pass it to explain) or "
    return (
        f"{checked} wholly on {wanted}, so the odd tensor {unchecked}is made during the call. "
        "Give torch.zeros, torch.arange and the like device=x.device."
    )


def _unregistered(module: nn.Module, wanted: torch.device) -> list[str]:
    """Tensors and layers that `module.to()` does not know about."""
    tensors: list[tuple[str, torch.Tensor]] = []
    layers: list[tuple[str, torch.Tensor]] = []
    routes = routes_of(PLAIN)
    registered = set(map(id, module.modules()))

    def enter(place: Place) -> bool:
        if not isinstance(place.obj, list | tuple | dict):
            return False
        return len(place.obj) <= _LONGEST_ATTRIBUTE and len(place.path) < _DEEPEST_ATTRIBUTE

    for prefix, owner in module.named_modules():
        own = {name: value for name, value in vars(owner).items() if name not in _REGISTERED}
        for place in places_in(own, routes, enter=enter, prefix=tuple(prefix.split(".")) if prefix else ()):
            if place.route.kind is Kind.TENSOR:
                tensors.append((show(without_data(place.path)), place.obj))
            elif isinstance(place.obj, nn.Module) and id(place.obj) not in registered:
                first = [*place.obj.parameters(), *place.obj.buffers()][:1]
                layers += [(show(without_data(place.path)), tensor) for tensor in first]
    return _strays(_PLAIN_ATTRIBUTE, tensors, wanted) + _strays(_HIDDEN_LAYER, layers, wanted)
