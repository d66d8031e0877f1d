"""Print the tree in columns, with long lists folded."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from batchmove._core import object_state
from batchmove._core.paths import Path, dotted, type_name, without_data
from batchmove._diagnostics.describe.guarded import attempt
from batchmove._diagnostics.describe.summary import size, summary
from batchmove._diagnostics.describe.tree import Node, Tree

_LIST_ITEMS = 3
_DICT_ITEMS = 40
_LINES = 400
_WIDEST_COLUMN = 40


class _Row(NamedTuple):
    name: str
    type: str
    facts: str


def render(tree: Tree) -> str:
    all_rows = _rows(tree.root, tree.shows_content)
    rows = list(itertools.islice(all_rows, _LINES))
    names, types = (min(_WIDEST_COLUMN, max(len(row[column]) for row in rows)) for column in (0, 1))
    lines = [f"{row.name:<{names}}  {row.type:<{types}}   {row.facts}".rstrip() for row in rows]
    if more := sum(1 for _ in all_rows):
        lines.append(f"... {more:,} more lines")
    total = f"{'' if tree.is_whole else 'at least '}{_counted(len(tree.tensors), 'tensor')}"
    sizes = ", ".join(f"{size(count)} on {device}" for device, count in tree.bytes_by_device.items())
    return "\n".join([*lines, f"{total}: {sizes}" if sizes else total])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _rows(root: Node, shows_content: bool) -> Iterator[_Row]:
    stack: list[tuple[Node, Path, bool] | _Row] = [(root, (), False)]
    while stack:
        item = stack.pop()
        if isinstance(item, _Row):
            yield item
            continue
        node, path, has_data_for_keys = item
        indent = "  " * min(len(path), 12)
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
            stack.append((child, path + step, id(child) in keyed_by_data))


def _is_tally(node: Node) -> bool:
    """Whether it is a mapping that counts or indexes things, such as words, and so is no record with fields."""
    cls = type(node.place.obj)
    return issubclass(cls, collections.Counter) or (issubclass(cls, Mapping) and len(node.children) > _DICT_ITEMS)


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
    obj = node.place.obj
    base = object_state.container_base(type(obj))
    if base is None:
        return summary(obj, shows_content)
    count = attempt(lambda: base.__len__(obj), 0)
    if not count or node.children or type(obj) not in (list, tuple) or node.place.first_seen is not None:
        return _counted(count, "item")
    first = [summary(item, shows_content) or type_name(item) for item in obj[:_LIST_ITEMS]]
    return f"{_counted(count, 'item')}: {', '.join(first)}{', ...' if count > _LIST_ITEMS else ''}"


def _unfolded(children: list[Node]) -> list[Node]:
    """The first few, and any later one with a device, dtype or remark that none before it has."""
    is_list = all(type(child.place.path[-1]) is int for child in children)
    if is_list and len(children) <= 2 * _LIST_ITEMS:
        return children
    shown: list[Node] = []
    kinds: set[Any] = set()
    for child in children:
        if len(shown) < (_LIST_ITEMS if is_list else _DICT_ITEMS) or not child.kinds <= kinds:
            shown.append(child)
            kinds |= child.kinds
    return shown
