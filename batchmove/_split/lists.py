"""`read_lists`: find the number of samples, and which lists are per sample. A pure function of the tree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from batchmove._split import list_rules
from batchmove._split.fit import Fit, both
from batchmove._split.list_facts import Facts, Siblings
from batchmove._split.tree import MIXED, Container, List, Part, Tree, descend, outermost_lists

KNOWN, ONLY_ONE_FITS, IN_DOUBT = "known", "only one fits", "in doubt"


class Verdict(NamedTuple):
    per_sample: bool
    reason: str
    """The name of a rule, or one of the three above."""
    sizes: frozenset[int] = frozenset()
    """The batch sizes that were still possible when it was given."""


@dataclass
class Reading:
    sizes: frozenset[int]
    """Empty if nothing has samples. There are two only with offsets that may or may not end with the total."""
    is_confirmed: bool = False
    """Whether no other size would have fitted."""
    verdicts: dict[List, Verdict] = field(default_factory=dict)

    @property
    def size(self) -> int | None:
        return min(self.sizes, default=None)

    def is_per_sample(self, part: Part) -> bool:
        return isinstance(part, List) and part in self.verdicts and self.verdicts[part].per_sample

    def reached(self, tree: Tree) -> list[Part]:
        """The parts that are not inside a sample."""
        return list(descend(tree.root, lambda part: not self.is_per_sample(part)))


def read_lists(tree: Tree, known: Mapping[List, bool], size: int | None = None) -> Reading | None:
    """`None` if no reading makes the sizes agree. `known` says of some lists whether they are per sample."""
    if tree.root is None:
        return Reading(frozenset([] if size is None else [size]))
    if size is None and not tree.groups and tree.root.rows not in (None, MIXED) and not tree.lists:
        return Reading(frozenset([tree.root.rows or 0]), is_confirmed=True)  # there is nothing to decide
    given = None if size is None else frozenset([size])
    fit = Fit(tree, known)
    if fit.sizes[tree.root] is None and size is None:
        fit = Fit(tree, known, counts_values=True)
    elif both(fit.sizes[tree.root], given) == frozenset() and (size is not None or _has_a_tensor_outside_lists(tree)):
        fit = Fit(tree, known, allows_unlike_items=True)
    sizes = both(fit.sizes[tree.root], given)
    if sizes is None:
        return Reading(frozenset())
    return _Reader(tree, fit, sizes).run() if sizes else None


def _has_a_tensor_outside_lists(tree: Tree) -> bool:
    parts = descend(tree.root, lambda part: part is tree.top or not isinstance(part, List))
    return any(part.rows is not None and not isinstance(part, Container) for part in parts)


class _Reader:
    """Decides the lists from the outside in. Each verdict narrows the sizes that are left for the others."""

    def __init__(self, tree: Tree, fit: Fit, sizes: frozenset[int]) -> None:
        self._tree, self._fit = tree, fit
        self._has_a_bare_tensor = _has_a_tensor_outside_lists(tree)
        self._reading = Reading(sizes, is_confirmed=len(sizes) == 1)

    def run(self) -> Reading:
        root = self._tree.root
        inside = outermost_lists(root) if type(root) is Container else []
        level = self._facts([root] if isinstance(root, List) else inside)
        of_values: list[Facts] = []
        while level:
            # A list that fits any size waits until the others have settled the size.
            of_values += [facts for facts in level if self._fit.sizes[facts.part] is None]
            level = self._decide([facts for facts in level if self._fit.sizes[facts.part] is not None])
        while of_values:
            of_values = self._decide(of_values)
        return self._reading

    def _facts(self, lists: list[List]) -> list[Facts]:
        siblings = Siblings(lists, self._has_a_bare_tensor)
        return [Facts(part, siblings, part is self._tree.top) for part in lists]

    def _decide(self, level: list[Facts]) -> list[Facts]:
        """Give a verdict on each list, the surest first, and return the lists that are inside the structure."""
        reading, inside = self._reading, []
        if len(reading.sizes) > 1:
            level = sorted(level, key=lambda facts: _ORDER.index(self._judge(facts).reason))
        for facts in level:
            if facts.part not in reading.verdicts:
                verdict = reading.verdicts[facts.part] = self._judge(facts)
                fits = self._fit.as_samples if verdict.per_sample else self._fit.as_structure
                reading.sizes = both(reading.sizes, fits[facts.part]) or reading.sizes
                inside += [] if verdict.per_sample else self._facts(outermost_lists(facts.part))
        return inside

    def _judge(self, facts: Facts) -> Verdict:
        part, sizes = facts.part, self._reading.sizes
        if (known := self._fit.known(part)) is not None:
            return Verdict(known, KNOWN, sizes)
        fits_as_samples = bool(sizes & self._fit.as_samples[part])
        if not fits_as_samples or not both(sizes, self._fit.as_structure[part]):
            is_doubtful = _may_be_time_major(facts) if fits_as_samples else _is_overruled(facts)
            return Verdict(fits_as_samples, IN_DOUBT if is_doubtful else ONLY_ONE_FITS, sizes)
        facts.sizes = sizes
        for rule in list_rules.RULES:
            if (answer := rule(facts)) is not None:
                return Verdict(answer, rule.__name__, sizes)
        return Verdict(list_rules.when_in_doubt(facts), IN_DOUBT, sizes)


_ORDER = [KNOWN, ONLY_ONE_FITS, *(rule.__name__ for rule in list_rules.RULES), IN_DOUBT]


def _may_be_time_major(facts: Facts) -> bool:
    """`(source, target)` of the shapes `(7, 32)` and `(9, 32)` fits only as two samples, but is surely 32.

    So does an RNN's `(h, c)` in a batch of two.
    """
    widths = {shape[1] if len(shape) > 1 else None for shape in facts.shapes}
    if not (facts.is_tuple and facts.is_few and facts.stands_alone) or len(widths) != 1 or None in widths:
        return False
    return facts.rows == MIXED if facts.is_top else widths == {facts.length} and facts.length > 1


def _is_overruled(facts: Facts) -> bool:
    """Sixteen images beside sixteen prompts fit only as three samples, if a `mean` of three numbers is there too.

    So do four media of two kinds beside four prompts.
    """
    is_telling = not facts.is_few or not (facts.siblings.beside_a_tensor or facts.is_tuple)
    return is_telling and bool(facts.shapes) and list_rules.beside_values(facts) is True
