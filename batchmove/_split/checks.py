"""The errors for a batch that the contract cannot read, and for one that it would cut wrongly though its sizes agree.

Four boxes in a batch of four images agree with the images by chance. The `batch_idx` beside them shows that they are
not one to a sample, and so the batch is refused until it has a rule. No check here ever chooses a reading.
"""

import array
import functools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.inspect import places_in
from batchmove._core.paths import Path, as_pattern, has_pattern, show, type_name
from batchmove._core.patterns import Pattern
from batchmove._core.routes import Kind, Routes
from batchmove._split import ragged
from batchmove._split.contract import Fit, may_be_a_setting, may_be_time_major
from batchmove._split.cut import says_size
from batchmove._split.layout import Container, Flat, Layout, List, LookupTable, Part, Rows

_HANDLER = "a Handler with size, take and concat"
_INFER = "dims=infer_dims(collate_fn, samples)"
_SCALARS = (type(None), bool, int, float, str, torch.device, torch.dtype)


# Batches that the contract cannot read


def size_error(fit: Fit, verb: str, expected: int | None) -> BatchMoveError:
    """For a batch whose parts do not agree with each other, or with the `expected` number of samples."""
    assert fit.tree.root is not None
    parts = _witnesses(fit, fit.tree.root)
    claims = [_what_it_holds(part) for part in parts[:4]]
    if len(claims) == 1 and fit.sizes[parts[0]] and expected is not None:
        claims.insert(0, f"it stands for {expected} samples")
    problem = claims[0] if len(claims) == 1 else f"{claims[0]}, but {', and '.join(claims[1:])}"
    return BatchMoveError(
        f"cannot {verb} this batch: {problem}.\nTo have the rules found for you, pass {_INFER}. Or write them in dims: "
        "an axis, a Ragged for flat rows, or None for a part that all samples share. "
        f"If no rule fits, register {_HANDLER} for the batch's type."
    )


def _witnesses(fit: Fit, part: Part) -> list[Part]:
    """Parts, at or below `part`, whose sizes cannot all be right. If it has a size, one part that shows it."""
    if not isinstance(part, Container) or (isinstance(part, List) and fit.as_samples[part]):
        return [part]
    by_sizes = {fit.sizes.get(inner): inner for inner in reversed(part.parts.values())}
    if frozenset() in by_sizes:
        return _witnesses(fit, by_sizes[frozenset()])
    counted = [inner for inner in part.parts.values() if fit.sizes.get(inner) and by_sizes[fit.sizes[inner]] is inner]
    return [_witnesses(fit, inner)[0] for inner in counted[: 1 if fit.sizes[part] else None]] or [part]


def _what_it_holds(part: Part) -> str:
    if isinstance(part, List):
        count, unit = len(part.items), "item"
    elif isinstance(part, Rows | LookupTable):
        count, unit = part.rows if isinstance(part, Rows) else part.length, "row" if part.shape else "sample"
    else:
        rule = f" and the rule {part.group.rule!r}" if isinstance(part, Flat) else ""
        return f"{show(part.path)} has the shape {ragged.shape_of(part)}{rule}"
    return f"{show(part.path)} has {count} {unit}{'' if count == 1 else 's'}"


def doubt_error(part: List, verb: str) -> BatchMoveError:
    """For a list that can be read in two ways."""
    axis = 1 if may_be_time_major(part) else part.along.axis
    other = f"each of its items holds every sample, pass {_rule((*part.path, '*'), axis)}"
    if part.is_private or may_be_a_setting(part):
        other = f"all samples share it, pass {_rule(part.path, None)}"
    private = " It is private, so only its class knows which." if part.is_private else ""
    return BatchMoveError(
        f"cannot {verb} this batch: {show(part.path)} can be read in two ways.{private}\nIf its {len(part.items)} "
        f"item(s) are one for each sample, pass {_rule(part.path, 0)}. If {other}. "
        "infer_dims(collate_fn, samples) finds the rule for you."
    )


def _rule(path: Path, value: object) -> str:
    return f"dims={{{as_pattern(path)}: {value}}}"


def refuse_closed_objects(layout: Layout, routes: Routes, verb: str) -> None:
    """An object that knows how to move, but shows us nothing that it could be moving, hides its samples."""
    for part in layout.reached:
        if not isinstance(part, Container) or part.rows is not None:
            continue
        cls = type(part.obj)
        if routes.opening[cls].kind is Kind.OPAQUE or (routes[cls].call is not None and _shows_nothing(part, routes)):
            raise BatchMoveError(
                f"cannot {verb} {show(part.path)}: a {type_name(part.obj)} can be moved, but nothing can open it. "
                f"Register {_HANDLER} for it."
            )


def _shows_nothing(part: Container, routes: Routes) -> bool:
    places = list(places_in(part.obj, routes))[1:]
    if any(p.route.kind in (Kind.TENSOR, Kind.ARRAY) or isinstance(p.obj, list | tuple) for p in places):
        return False
    return not places or any(p.route.kind is not Kind.OPEN and type(p.obj) not in _SCALARS for p in places)


# Parts that every shard would get whole, though they describe the samples


def refuse_idle_rules(layout: Layout, was_cut: Collection[Part], patterns: Collection[Pattern]) -> None:
    """A rule that names a part and gives it an axis must have cut it."""
    for container in layout.reached:
        if not isinstance(container, Container) or container.along.rule is None or container in layout.per_sample:
            continue
        for name, child in container.children.items():
            is_absent = child is None or (isinstance(child, Mapping | list | tuple) and not child)
            is_uncut = not is_absent and container.parts.get(name) not in was_cut
            rule = container.along.rule.step(name) if is_uncut else None
            if rule is None or rule.axis is None:
                continue
            if any(pattern in patterns and not pattern.has_wildcard for pattern in rule.matched):
                raise BatchMoveError(
                    f"cannot split {show((*container.path, name))}: its dims rule is {rule.axis!r}, but this "
                    f"{type_name(child)} has no rows to cut. Remove the rule, or register {_HANDLER} for it."
                )


def refuse_uncut_parts(layout: Layout, was_cut: Collection[Part]) -> None:
    """A table or an object that was not cut, though it has a length, may describe the samples."""
    for part in layout.reached:
        if part in was_cut:
            continue
        if isinstance(part, LookupTable) and part.length != 1:
            problem = f"this {type_name(part.obj)} has {part.length} rows, in a batch of {layout.size}."
            raise _not_per_sample("split", part.path, problem)
        if isinstance(part, Container) and says_size(part, layout.size or 0):
            problem = f"the length of this {type_name(part.obj)} is the batch's size. To cut it, register {_HANDLER}."
            raise _not_per_sample("split", part.path, problem)


_SIZE = re.compile(r"_*(batch_size|bsz|n(um)?_?(samples|examples|sentences|graphs))")


def may_follow_the_size(path: Path, value: Any) -> bool:
    """Whether a value that cannot be cut is of a kind that may count or list the samples."""
    is_a_count = type(value) is int and bool(_SIZE.fullmatch(_name(path[-1:])))
    return is_a_count or isinstance(value, range | array.array | torch.nn.Module)


def refuse_values_that_follow_the_size(layout: Layout, verb: str, shared: set[Path]) -> None:
    """Values are passed on as they are, which is wrong for one that counts or lists the samples.

    One that does not match this batch's size is added to `shared`, so that it may match a later one's by chance.
    """
    for path, value in _values(layout):
        if not may_follow_the_size(path, value):
            continue
        if type(value) is int:
            sizes, problem = {value}, "it seems to be the number of samples. Use batchmove.batch_size in its place."
        elif isinstance(value, range | array.array):
            sizes, problem = {len(value)}, "it has an item for each sample. To cut it, make it a list."
        else:
            sizes = {len(tensor) if tensor.ndim else -1 for tensor in (*value.parameters(), *value.buffers())}
            problem = f"its tensors have a row for each sample. To cut it, register {_HANDLER} for {type_name(value)}."
        if sizes != {layout.size}:
            shared.add(path)
        elif path not in shared:
            raise _not_per_sample(verb, path, problem)


def _values(layout: Layout) -> Iterator[tuple[Path, Any]]:
    """The children that are no parts, and have no rule."""
    for part in layout.reached:
        if type(part) is Container and len(part.children) > len(part.parts):
            for name, child in part.children.items():
                if name not in part.parts and name not in part.shared:
                    yield (*part.path, name), child


def _not_per_sample(verb: str, path: Path, problem: str) -> BatchMoveError:
    name = as_pattern(path) if has_pattern(path) else "it, passed by keyword,"
    return BatchMoveError(f"cannot {verb} {show(path)}: {problem} If all samples share it, set {name} to None in dims.")


# An index or offsets with no rule

_SAMPLE_INDEX = re.compile(r"(^|_)((batch|seq|sequence)_?(idx|index|indices|inds?)|batch_?ids?)$")
_ANY_INDEX = re.compile(
    r"(^|_)(batch|(image|img|sample|example|graph|segment)_?(idxs?|index|indices|inds?))$|^_?(idx|index)(_m)?$"
)
_OFFSETS = re.compile(r"(^|_)(offsets?|(ind)?ptr|row_splits)($|_)|^cu_")
_LENGTHS = re.compile(r"(^|_)(n|num|counts?|sizes|\w*lens?|\w*lengths?)($|_)")
_POSITIONS = "position_ids"


class _Numbering(NamedTuple):
    """How a part may divide flat rows among the samples."""

    form: str
    samples: int
    """How many it shows. There may be more than an index shows."""
    rows: int


@functools.lru_cache(maxsize=1024)
def may_number_rows(key: Hashable) -> bool:
    """Whether a tensor under this key needs a look, because it may be an index, offsets or positions."""
    name = _name((key,))
    return name == _POSITIONS or any(names.search(name) for names in (_SAMPLE_INDEX, _ANY_INDEX, _OFFSETS))


def _name(path: Path) -> str:
    """The last key on the path that is a name, in lower case."""
    return next((step.lower() for step in reversed(path) if isinstance(step, str) and len(step) < 200), "")


def refuse_numbering_with_no_rule(layout: Layout, verb: str, renumbers: bool) -> None:
    """Refuse a batch whose rows seem to be flat ones and, if the operation `renumbers`, any index or offsets."""
    size = layout.size or 0
    numberings = [(part, found) for part in layout.reached for found in _numberings(part, size)]
    shapes = [part.shape or () for part in layout.reached if isinstance(part, Rows)] if numberings else []
    flat_rows = {rows for shape in shapes for rows in shape if ragged.flat_axis(shape, rows) is not None}
    for part, found in numberings:
        is_about_one_row_each = found.form == "index" and 1 < size < 2 * found.samples
        shows_another_size = found.samples > 1 and found.samples != size and found.rows > 1
        if found.rows in flat_rows and shows_another_size and not is_about_one_row_each:
            problem = f"it is read as {size} sample(s), but {show(part.path)} shows {found.samples} in it"
        elif renumbers and found.form in ("index", "offsets") and found.samples <= size == found.rows:
            problem = f"{show(part.path)} looks like the {found.form} of flat rows, but has no rule"
        else:
            continue
        rule = "Ragged rule" if found.form == "positions" else f"Ragged({found.form}={as_pattern(part.path)})"
        otherwise = 0 if isinstance(part, Rows) or part in layout.per_sample else None
        raise BatchMoveError(
            f"cannot {verb} this batch: {problem}.\nPass {_INFER}, or give each part whose rows it divides a "
            f"{rule}. If it is an ordinary value, set {as_pattern(part.path)} to {otherwise} in dims."
        )


def refuse_idle_index(layout: Layout, verb: str) -> None:
    """An index whose rule no other part has is renumbered alone. That is right only while no rows go with it."""
    for group in layout.tree.groups:
        is_alone = group.rule.index is not None and group.rule.column is None and not group.flats
        numbers = _host_numbers(group.key) if group.key is not None and is_alone else None
        if numbers is not None and numbers.size == layout.size and (numbers.flatten() != np.arange(numbers.size)).any():
            raise BatchMoveError(
                f"cannot {verb} this batch: by its {group.rule!r} some samples have several rows and others none, "
                "but no other part has that rule. Give it to each part whose rows the index divides. If the rules "
                "are from infer_dims, give that samples with different numbers of rows."
            )


def _numberings(part: Part, size: int) -> Iterator[_Numbering]:
    """It takes both the name and the values. Those are read only on the host, so this never waits for a device."""
    name, rule = _name(part.path), part.along.rule
    is_a_list_of_values = isinstance(part, List) and part.rows is None
    is_suspect = (isinstance(part, Rows) or is_a_list_of_values) and may_number_rows(name)
    may_be_lengths = is_a_list_of_values and _LENGTHS.search(name)
    has_a_rule = rule is not None and bool(rule.matched)
    if has_a_rule or not (is_suspect or may_be_lengths):
        return
    numbers = _host_numbers(part)
    if numbers is None:
        is_on_a_device = isinstance(part.obj, torch.Tensor) and not part.obj.is_cpu
        if is_on_a_device and _SAMPLE_INDEX.search(name) and part.shape == (size,):
            yield _Numbering("index", size, size)
    elif numbers.squeeze().ndim <= 1:
        yield from _numberings_by_name(name, numbers)


def _numberings_by_name(name: str, matrix: np.ndarray) -> Iterator[_Numbering]:
    """The ways in which these numbers could divide flat rows, if they are what `name` suggests."""
    numbers = matrix.flatten()
    count, first, last, is_sorted = len(numbers), int(numbers[0]), int(numbers[-1]), (np.diff(numbers) >= 0).all()
    if name == _POSITIONS:
        zeros = numbers == 0
        counts_up = first == 0 and (zeros[1:] | (np.diff(numbers) == 1)).all()
        if counts_up and (zeros[1:] & ~zeros[:-1]).any():  # padding on the left, with its run of zeros, never restarts
            yield _Numbering("positions", int(zeros.sum()), count)
    elif _OFFSETS.search(name):
        if is_sorted:
            yield _Numbering("offsets", count - 1, last) if first == 0 else _Numbering("ends", count, last)
        if is_sorted and first == 0 < last <= count:  # they leave out the total, which is then their own length
            yield _Numbering("offsets", count, count)
    elif _SAMPLE_INDEX.search(name) or _ANY_INDEX.search(name):
        # `sample_idx` may be each sample's place in the dataset, but then no number is there twice.
        has_repeats = first == 0 and len(set(numbers.tolist())) < count
        rises = is_sorted and last > 0
        counts_samples = rises and (has_repeats or _SAMPLE_INDEX.search(name))
        is_a_column = matrix.shape[1:] == (1,)  # as a sample's experimental batch is
        if (name == "batch_idx" or counts_samples) and not is_a_column:
            yield _Numbering("index", int(numbers.max()) + 1, count)
    else:
        yield _Numbering("lengths", count, int(numbers.sum()))


def _host_numbers(part: Part) -> np.ndarray | None:
    """Its values, if they are on the host, and all are whole numbers that are not negative."""
    obj = part.obj
    is_dense_on_host = type(obj) is torch.Tensor and obj.is_cpu and obj.layout is torch.strided
    if isinstance(obj, list | tuple):
        obj = np.array(obj) if all(type(item) is int for item in obj) else None
    elif is_dense_on_host and part.shape is not None:
        obj = None if obj.ndim > 2 or obj.is_complex() or obj.is_quantized else obj.detach().double().numpy()
    holds_numbers = isinstance(obj, np.ndarray) and obj.size and obj.dtype.kind in "iuf"
    if not holds_numbers or not (np.isfinite(obj) & (obj >= 0) & (obj == obj.round())).all():
        return None
    return np.asarray(obj, np.int64)
