"""`Fit`: which numbers of samples each part of a batch could hold, under each reading of its lists."""

from collections.abc import Mapping

from batchmove._split.list_facts import collated_size, is_a_pair_of_texts, is_alike
from batchmove._split.tree import Container, Flat, Key, List, Part, Table, Tree

Sizes = frozenset[int] | None
"""The numbers of samples that a part could hold. `None` is any number."""
_NO_SIZE = frozenset[int]()


def both(a: Sizes, b: Sizes) -> Sizes:
    return b if a is None else a if b is None else a & b


class Fit:
    """Works out, from the leaves up, which sizes each part could have.

    Four tensors of 3 rows in a list fit 3 samples as structure, and 4 as one item per sample. A list of plain values
    fits any size, since it can be shared, unless the batch has no tensors: `counts_values`. Items that are unlike
    each other are samples only as a last resort: `allows_unlike_items`.
    """

    def __init__(
        self, tree: Tree, known: Mapping[List, bool], counts_values: bool = False, allows_unlike_items: bool = False
    ) -> None:
        self._top, self._known = tree.top, known
        self._counts_values, self._allows_unlike_items = counts_values, allows_unlike_items
        self.sizes: dict[Part, Sizes] = {}
        self.as_structure: dict[List, Sizes] = {}
        self.as_samples: dict[List, frozenset[int]] = {}
        for part in tree.parts:
            self.sizes[part] = self._of_list(part) if isinstance(part, List) else self._of(part)

    def known(self, part: List) -> bool | None:
        return self._known.get(part) if part.by_rule is None else part.by_rule

    def _of(self, part: Part) -> Sizes:
        if isinstance(part, Container):
            sizes = None
            for inner in part.parts.values():
                sizes = both(sizes, self.sizes.get(inner))
            return sizes
        if isinstance(part, Key) and part.group.rule.offsets is not None:
            return frozenset([max(0, len(part.obj) - 1), len(part.obj)])
        if isinstance(part, Flat) and part.group.lengths is not None:
            return frozenset([len(part.group.lengths)])
        rows = part.length if isinstance(part, Table) and self._counts_values else part.rows
        return None if rows is None else frozenset([rows])

    def _of_list(self, part: List) -> Sizes:
        structure = self.as_structure[part] = self._of(part) if self._may_be_structure(part) else _NO_SIZE
        samples = self.as_samples[part] = frozenset([len(part.items)]) if self._may_be_samples(part) else _NO_SIZE
        return None if structure is None else structure | samples

    def _may_be_structure(self, part: List) -> bool:
        if (known := self.known(part)) is not None:
            return not known
        if self._counts_values and not part.is_private:
            may_hold_columns = part is self._top or collated_size(part) is not None or is_a_pair_of_texts(part)
            return may_hold_columns and self._of(part) is not None
        return True

    def _may_be_samples(self, part: List) -> bool:
        if (known := self.known(part)) is not None:
            return known
        if self._counts_values:
            return part is not self._top or (is_alike(part) and not _is_a_tuple_of_columns(part))
        is_excused = self._allows_unlike_items and part is not self._top
        return self.as_structure[part] is None or is_excused or is_alike(part)


def _is_a_tuple_of_columns(part: List) -> bool:
    """`(texts, labels)` is never two samples, so columns of different lengths are an error."""
    columns = [inner for inner in part.parts.values() if isinstance(inner, List)]
    return isinstance(part.obj, tuple) and 0 < len(columns) == len(part.items)
