"""The error for sizes that disagree, and the `dims` rule that cures it.

A rule is suggested only if it accounts for every part, since wrong advice is worse than none.
"""

import collections
import re
from dataclasses import dataclass, field

from batchmove._core.errors import BatchMoveError
from batchmove._core.paths import Argument, as_pattern, dotted, has_pattern, show
from batchmove._split.clues import Clue, find_clues, holds_indices, name_of
from batchmove._split.list_facts import collated_size, is_alike
from batchmove._split.ragged import flat_axis
from batchmove._split.tree import MIXED, Flat, Key, List, Part, Rows, Table, Tree, descend

Sizes = dict[Part, int]
"""The parts whose size counts, each with its number of rows or items."""

_SHARED = re.compile(
    r"(^|_)(adj|adjacency|laplacian|table|lookup|vocab|codebook|prototypes|class_weights?|priors?|mean|std|basis)($|_)"
)
_BROADCAST = re.compile(r"(^|_)(mask|pos|position|positions|bias|scale|temperature|weight)($|_)")
_FLAT = re.compile(r"box|point|coord|xyz")
_MOST = 12
_OTHERWISE = "register a Handler with size, take and concat for the batch's type"


def size_error(tree: Tree, verb: str, expected: int | None = None) -> BatchMoveError:
    sizes = _counted_parts(tree)
    counts = collections.Counter(sizes.values())
    if len(counts) == 1 and expected is not None:
        return BatchMoveError(
            f"cannot {verb} this batch: it stands for {expected} samples, but {_has(next(iter(sizes)), sizes)}. "
            "Give each part one row per sample, or name its axis in dims."
        )
    if len(counts) < 2:
        return BatchMoveError(
            f"cannot {verb} this batch: its parts do not agree on the number of samples. Check that each dims rule, "
            "and the offsets or lengths of each Ragged, fit this batch."
        )
    usual = counts.most_common(1)[0][0]
    good, odd = (next(part for part, size in sizes.items() if (size == usual) is is_good) for is_good in (True, False))
    problem = f"{_has(good, sizes)}, but {_has(odd, sizes).removesuffix(' rows')}"
    return BatchMoveError(f"cannot {verb} this batch: {problem}.\n{_cure(tree, sizes, odd)}")


def _has(part: Part, sizes: Sizes) -> str:
    unit = "item" if isinstance(part, List) else "row" if part.shape is not None else "sample"
    return f"{show(part.path)} has {sizes[part]} {unit}{'' if sizes[part] == 1 else 's'}"


def _counted_parts(tree: Tree) -> Sizes:
    """Tensors, and the lists that are probably per sample, without what is inside those."""
    top, has_tensors = tree.top, tree.root is not None and tree.root.rows is not None
    outside = descend(tree.root, lambda part: part is top or not isinstance(part, List))
    firm = next((part.rows for part in outside if isinstance(part, Rows)), None)

    def is_per_sample(part: Part) -> bool:
        if not isinstance(part, List) or part.by_rule is not None:
            return isinstance(part, List) and bool(part.by_rule)
        if part is top or not has_tensors:
            return part is not top and not part.is_private and not collated_size(part)
        return part.rows is not None and (part.rows == MIXED or len(part.items) == firm != part.rows) and is_alike(part)

    sizes: Sizes = {}
    for part in descend(tree.root, lambda part: not is_per_sample(part)):
        if isinstance(part, Rows):
            sizes[part] = part.rows
        elif isinstance(part, Table) and not has_tensors:
            sizes[part] = part.length
        elif isinstance(part, List) and is_per_sample(part):
            sizes[part] = len(part.items)
    return sizes


@dataclass
class Plan:
    """The rules that would make a batch one of `size` samples."""

    size: int
    ragged: dict[Part, Clue] = field(default_factory=dict)
    axes: dict[Part, int] = field(default_factory=dict)
    shared: list[Part] = field(default_factory=list)
    is_complete: bool = True

    @property
    def source(self) -> str:
        rules = {part: clue.source for part, clue in self.ragged.items()} | {p: str(a) for p, a in self.axes.items()}
        rules |= dict.fromkeys(self.shared, "None")
        return f"dims={{{', '.join(f'{as_pattern(part.path)}: {rule}' for part, rule in rules.items())}}}"

    @property
    def sentence(self) -> str:
        claims = [
            _claim(
                list(self.ragged),
                "holds the samples' rows one after another",
                "hold the samples' rows one after another",
            ),
            _claim(list(self.axes), "has its samples on axis 1", "have their samples on axis 1"),
            _claim(self.shared, "is shared by all samples", "are shared by all samples"),
        ]
        return f"If {', and '.join(filter(None, claims))}, pass {self.source}."


def _claim(parts: list[Part], one: str, several: str) -> str:
    names = ", ".join(show(part.path) for part in parts[:3]) + (" and others" if len(parts) > 3 else "")
    return f"{names} {one if len(parts) == 1 else several}" if parts else ""


def best_plan(tree: Tree, sizes: Sizes, among: list[int] | None = None) -> Plan | None:
    """The complete plan with the fewest guesses, for one of the batch sizes `among`."""
    value_lists = _value_lists(tree, sizes)
    clues = find_clues(tree, [*sizes, *value_lists])[: 4 * _MOST]
    common = [size for size, _ in collections.Counter(sizes.values()).most_common(4)]
    implied = [clue.sizes.start for clue in clues if clue.kind == "offsets"][:4]
    plans = [
        _Planner(size, sizes, clues, common[0]).plan(value_lists) for size in dict.fromkeys(among or common + implied)
    ]
    usable = [plan for plan in plans if plan.is_complete and plan.size and plan.source != "dims={}"]

    def doubts(plan: Plan) -> tuple[int, int]:
        ignored = sum(clue.is_sure and clue.total is not None and plan.size not in clue.sizes for clue in clues)
        return ignored, len(plan.shared) + 2 * len(plan.axes)

    return min(usable, key=doubts, default=None)


def _value_lists(tree: Tree, sizes: Sizes) -> list[List]:
    parts = descend(tree.root, lambda part: part not in sizes and not (isinstance(part, List) and part.rows is None))
    return [part for part in parts if isinstance(part, List) and part.rows is None and part not in sizes]


class _Planner:
    def __init__(self, size: int, sizes: Sizes, clues: list[Clue], usual: int) -> None:
        self._size, self._sizes, self._is_usual = size, sizes, size == usual
        ranks = {len(part.shape or (0,)) for part, rows in sizes.items() if rows == size}
        has_images = any(len(part.shape or ()) > 3 or _FLAT.search(name_of(part.path)) for part in sizes)
        self._may_be_time_major = 1 in ranks and not has_images  # labels or lengths vouch for the size
        self._clues = [clue for clue in clues if size in clue.sizes and (clue.total != size or clue.kind == "offsets")]
        self._keys = {clue.part: clue for clue in self._clues if clue.kind != "lengths"}

    def plan(self, value_lists: list[List]) -> Plan:
        plan = Plan(self._size)
        for part, rows in self._sizes.items():
            if rows != self._size and part not in self._keys:
                self._account_for(part, plan)
        for part in value_lists:
            clue = self._clue_for(part, (len(part.items),))
            if clue in plan.ragged.values() and clue and part not in self._keys and len(part.items) != self._size:
                plan.ragged[part] = clue
        used = {clue.part for clue in plan.ragged.values()}
        spare = {part: clue for part, clue in self._keys.items() if part not in used}
        plan.ragged |= {p: c for p, c in spare.items() if c.is_sure or self._sizes.get(p, self._size) != self._size}
        changed = [*plan.ragged, *plan.axes, *plan.shared]
        plan.is_complete &= len(changed) <= _MOST and all(has_pattern(part.path) for part in changed)
        return plan

    def _account_for(self, part: Part, plan: Plan) -> None:
        shape, name = part.shape or (self._sizes[part],), name_of(part.path)
        clue = self._clue_for(part, shape)
        if _SHARED.search(name) and clue is None:
            plan.shared.append(part)
        elif holds_indices(part) or (clue is not None and shape[:2] == (clue.total, clue.total) and shape[0] > 4):
            plan.is_complete = False
        elif clue is not None:
            plan.ragged[part] = clue
        elif _FLAT.search(name):
            plan.is_complete = False
        elif shape[1:2] == (self._size,) and self._size > 1 and self._may_be_time_major:
            plan.axes[part] = 1
        elif self._is_usual and _has_a_shared_shape(part, name):
            plan.shared.append(part)
        else:
            plan.is_complete = False

    def _clue_for(self, part: Part, shape: tuple[int, ...]) -> Clue | None:
        """Of the clues that fit its rows, the one with the nearest path."""
        fitting = [clue for clue in self._clues if clue.total is not None and flat_axis(shape, clue.total) is not None]
        open_ended = [c for c in self._clues if c.total is None and len(shape) == 1 and shape[0] >= int(c.part.obj[-1])]
        words = set(re.split(r"[._]", dotted(part.path)))

        def nearness(clue: Clue) -> tuple[bool, int, bool]:
            return (
                "lambda" not in clue.source,
                len(words & set(re.split(r"[._]", dotted(clue.part.path)))),
                clue.kind != "lengths",
            )

        return max(fitting or open_ended, key=nearness, default=None)


def _has_a_shared_shape(part: Part, name: str) -> bool:
    """A square matrix, or a mask or the like whose first axis of 1 would broadcast."""
    shape = part.shape or ()
    if len(shape) == 2 and shape[0] == shape[1] > 4:
        return True
    return shape[:1] == (1,) and bool(_BROADCAST.search(name))


def _cure(tree: Tree, sizes: Sizes, odd: Part) -> str:
    has_rules = any(isinstance(part, Flat | Key) for part in tree.parts)
    plan = best_plan(tree, sizes)
    if plan is not None:
        return f"{plan.sentence}{' Keep the rules that you have.' * has_rules}\nOtherwise, {_OTHERWISE}."
    if len(odd.path) == 1 and isinstance(odd.path[0], Argument):
        return "If it is shared by all samples, pass it by keyword, and set that name to None in dims."
    return (
        f"Nothing in the batch shows how they belong together, so {_OTHERWISE}. Or use dims: Ragged is for rows "
        "that have an index, lengths or offsets, and None is only for a part that all samples share."
    )
