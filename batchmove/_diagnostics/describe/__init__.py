"""`describe`: a batch as a readable tree.

Printing a batch shows pages of numbers, and not what one is looking for: the shapes, the devices, and what a move would
leave behind. `tree.py` reads those, and this file prints them in columns, with long lists folded. No tensor's values
are read, so nothing waits for a device.

The same tree ends each note on an exception. Tracebacks end up in logs, so there it shows no content: no value, and
`*` for each key that may be data, as a patient's name is.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from batchmove._core import object_state
from batchmove._core.paths import Path, dotted, escape, type_name, without_data
from batchmove._diagnostics.describe.guarded import attempt, is_tensor, one_line
from batchmove._diagnostics.describe.tree import Node, Tree, nbytes
from batchmove._mover import Mover, Options, move_rules, mover_for
from batchmove._pickles import lasting, public

_LIST_ITEMS = 3
"""How many items of a list are shown before the rest are folded away."""
_DICT_ITEMS = 40
"""The same for a dict or an object. A dict with more keys than this is taken for data, and not for a record."""
_MOST_LINES = 400
_WIDEST_COLUMN = 40
_DEEPEST_INDENT = 12
_LONGEST_TEXT = 60


@lasting("Description")
class Description(str):
    """Text that shows as itself in a REPL."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@public
def describe(batch: Any, **options: Unpack[Options]) -> str:
    """A tree of the batch: each part's path, type, shape, dtype, device, size and handler, and what stays.

    Args:
        batch: Anything. It may be broken: what a property or a handler raises is shown on its line.
        **options: Those of `move`, such as `keep` and `dtype`. The tree shows what they would do.

    Returns:
        The tree as text, which shows without quotes in a REPL.

    Raises:
        BatchMoveError: If an option is unknown or invalid, or plain containers are nested too deeply for any operation.

    >>> import torch
    >>> describe({"x": torch.ones(4, 8), "lengths": torch.ones(4).long()}, keep=["lengths"])
    batch      dict     2 items  handler: dict
      x        Tensor   [4, 8] float32 cpu  128 B
      lengths  Tensor   [4] int64 cpu  32 B  stays: a keep rule
    2 tensors: 160 B on cpu
    """
    rules = move_rules(mover_for(options))
    return Description(_render(Tree(batch, rules.routes, rules.rule, shows_content=True)))


def describe_without_content(batch: Any, mover: Mover) -> str:
    """For a note on an exception: no value, no error's message, and no key that may be data."""
    rules = move_rules(mover)
    return _render(Tree(batch, rules.routes, rules.rule, shows_content=False))


class _Row(NamedTuple):
    name: str
    type: str
    facts: str


def _render(tree: Tree) -> str:
    all_rows = _rows(tree.root, tree.shows_content)
    rows = list(itertools.islice(all_rows, _MOST_LINES))
    names, types = (min(_WIDEST_COLUMN, max(len(row[column]) for row in rows)) for column in (0, 1))
    lines = [f"{row.name:<{names}}  {row.type:<{types}}   {row.facts}".rstrip() for row in rows]
    if more := sum(1 for _ in all_rows):
        lines.append(f"... {more:,} more lines")
    total = f"{'' if tree.is_whole else 'at least '}{_counted(len(tree.tensors), 'tensor')}"
    sizes = ", ".join(f"{_size(count)} on {device}" for device, count in tree.bytes_by_device.items())
    return "\n".join([*lines, f"{total}: {sizes}" if sizes else total])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


class _Pending(NamedTuple):
    """A part that is yet to be printed."""

    node: Node
    path: Path
    """As it is shown, which may be with `*` for some keys."""
    has_data_for_keys: bool


def _rows(root: Node, shows_content: bool) -> Iterator[_Row]:
    """Parents first. It keeps its own stack, since a batch can be deeper than Python's."""
    stack: list[_Pending | _Row] = [_Pending(root, (), has_data_for_keys=False)]
    while stack:
        item = stack.pop()
        if isinstance(item, _Row):
            yield item
            continue
        node, path, has_data_for_keys = item
        indent = "  " * min(len(path), _DEEPEST_INDENT)
        facts = "  ".join(filter(None, (_facts(node, shows_content), node.remark)))
        yield _Row(indent + _name(path), type_name(node.place.obj), facts)
        shown = _unfolded(node.children)
        if folded := len(node.children) - len(shown):
            stack.append(_Row(f"{indent}  ...", "", f"{folded:,} more, with no other device or dtype"))
        keyed_by_data = set() if shows_content else _keyed_by_data(node)
        for child in reversed(shown):
            step = child.place.path[-1:]
            if not shows_content:
                step = ("*",) if has_data_for_keys or _is_tally(node) else without_data(step)
            stack.append(_Pending(child, path + step, id(child) in keyed_by_data))


def _is_tally(node: Node) -> bool:
    """Whether it is a mapping that counts or indexes things, such as words, and so is no record with fields."""
    cls = type(node.place.obj)
    is_large_mapping = issubclass(cls, Mapping) and len(node.children) > _DICT_ITEMS
    return is_large_mapping or issubclass(cls, collections.Counter)


def _keyed_by_data(parent: Node) -> set[int]:
    """The ids of the children whose keys may be data, though they look like names.

    Those are the mappings that hold no tensor, whose paths no note needs; and the mappings in a list whose keys differ
    from one sample to the next.
    """
    mappings = [child for child in parent.children if issubclass(type(child.place.obj), Mapping)]
    if issubclass(type(parent.place.obj), list | tuple):
        keys = [[inner.place.path[-1] for inner in child.children] for child in mappings]
        if attempt(lambda: any(set(each) != set(keys[0]) for each in keys), True):
            return set(map(id, mappings))
    return {id(child) for child in mappings if not child.kinds}


def _name(path: Path) -> str:
    return attempt(lambda: dotted(path) or "batch") or f"<a {type_name(path[-1])} that cannot be printed>"


def _facts(node: Node, shows_content: bool) -> str:
    """A container's number of items, or else the part's summary."""
    obj = node.place.obj
    base = object_state.container_base(type(obj))
    if base is None:
        return _summary(obj, shows_content)
    count = attempt(lambda: base.__len__(obj), 0)
    items_are_shown_elsewhere = node.children or node.place.first_seen is not None
    if not count or items_are_shown_elsewhere or type(obj) not in (list, tuple):
        return _counted(count, "item")
    first = [_summary(item, shows_content) or type_name(item) for item in obj[:_LIST_ITEMS]]
    return f"{_counted(count, 'item')}: {', '.join(first)}{', ...' if count > _LIST_ITEMS else ''}"


def _unfolded(children: list[Node]) -> list[Node]:
    """The first few, and any later one with a device, dtype or remark that none before it has."""
    is_list = all(type(child.place.path[-1]) is int for child in children)
    if is_list and len(children) <= 2 * _LIST_ITEMS:
        return children
    first_few = _LIST_ITEMS if is_list else _DICT_ITEMS
    shown: list[Node] = []
    kinds: set[Any] = set()
    for child in children:
        if len(shown) < first_few or child.kinds - kinds:
            shown.append(child)
            kinds |= child.kinds
    return shown


def _summary(obj: Any, shows_content: bool) -> str:
    """One line on a tensor, an array or a plain value. For any other object it is empty: no user's `repr` is called."""
    cls = type(obj)
    try:
        if is_tensor(obj):
            return _tensor_summary(obj)
        if issubclass(cls, np.ndarray):
            return f"{list(obj.shape)} {escape(str(obj.dtype))}  {_size(obj.nbytes)}"
    except Exception as error:
        return f"reading it raises {one_line(error, shows_content)}"
    if not shows_content:
        return ""
    if cls in (str, bytes):
        return escape(repr(obj[:_LONGEST_TEXT])) + ("..." if len(obj) > _LONGEST_TEXT else "")
    is_short_int = cls is int and abs(obj) < 10**_LONGEST_TEXT
    return repr(obj) if is_short_int or cls in (type(None), bool, float) else ""


def _tensor_summary(tensor: torch.Tensor) -> str:
    shape = f"[{tensor.size(0)}, ...] nested" if tensor.is_nested else str(list(tensor.shape))
    words = [shape, str(tensor.dtype), str(tensor.device)]
    if tensor.layout is not torch.strided or tensor.is_nested:
        words.append(str(tensor.layout))
    elif tensor.is_cpu and tensor.is_pinned():
        words.append("pinned")
    if tensor.requires_grad:
        words.append("requires_grad")
    return f"{' '.join(word.removeprefix('torch.') for word in words)}  {_size(nbytes(tensor))}"


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
