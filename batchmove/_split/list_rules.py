"""The rules that say whether a list is per sample or structure. docs/splitting.md has a row for each.

A rule is asked only about a list for which both readings make the batch's sizes agree. The first answer stands.
"""

from collections.abc import Callable

from batchmove._split.list_facts import FEW, Facts, collated_size, holds_records, may_be_a_setting
from batchmove._split.tree import MIXED

PER_SAMPLE, STRUCTURE = True, False


def single_graphs(f: Facts) -> bool | None:
    return PER_SAMPLE if f.holds_graphs else None


def records_with_plain_values(f: Facts) -> bool | None:
    """`[(image, 3), (image, 7)]`"""
    return PER_SAMPLE if f.has_tensors and not (f.is_top and f.is_tuple) and f.holds_plain_values else None


def longer_side(f: Facts) -> bool | None:
    """Sixteen pairs of strings are sixteen samples, and so are two tuples of sixteen strings."""
    if not f.is_top or f.columns is None or f.is_few == (f.columns <= FEW):
        return None
    if not f.is_few:
        return PER_SAMPLE
    return STRUCTURE if f.has_tensors or f.holds_tuples or f.holds_two_texts else None  # numbers may be tokens


def lists_of_lists(f: Facts) -> bool | None:
    """`{"boxes": [[a, b], [c, d]]}`, where either this list or those in it must be per sample."""
    must_be_one = f.has_tensors and not f.rows_fit
    return PER_SAMPLE if must_be_one and (not f.is_top or f.holds_tuples or not f.is_few) else None


def inputs_and_targets(f: Facts) -> bool | None:
    """The batch is a pair, or a short tuple."""
    if not f.is_top or not f.is_few or not (f.is_tuple or f.length <= 2):
        return None
    are_columns = f.columns is not None and (f.holds_tuples or not isinstance(f.part.items[0], list))
    return STRUCTURE if f.has_tensors or are_columns or (f.is_tuple and f.part.parts) else None


def beside_values(f: Facts) -> bool | None:
    """Sixteen images beside sixteen prompts; or eight frames of sixteen rows, beside sixteen ids."""
    if not f.has_tensors or f.rows == f.length:
        return None
    if f.length in f.siblings.values and f.rows not in f.siblings.strings:
        return PER_SAMPLE if f.rows not in f.siblings.values or not f.is_few else None
    return STRUCTURE if f.rows in f.siblings.strings and (f.is_few or f.length not in f.siblings.strings) else None


def images_and_targets(f: Facts) -> bool | None:
    """Three RGB images beside three ragged targets; two beside two records of three boxes; or records from `zip`."""
    if f.rows is None or f.is_top:
        return None
    if f.rows == f.length in f.siblings.with_other_rows and not f.siblings.beside_a_tensor:
        return PER_SAMPLE
    if f.is_tuple and holds_records(f.part) and (f.rows == f.length or f.siblings.with_tensors(f.length) > 1):
        return PER_SAMPLE
    return PER_SAMPLE if f.siblings.records[f.length] and _may_be_images(f) else None


def varied_shapes(f: Facts) -> bool | None:
    """Eight clips of `(2, 31)`, `(2, 20)`, `(2, 27)` and so on."""
    if f.rows is None or len(f.shapes) < 3:
        return None
    if f.is_few:
        return PER_SAMPLE if f.rows < f.length and f.siblings.with_tensors(f.length) > 1 else None
    return PER_SAMPLE if f.rows <= f.length or 2 * len(f.shapes) > f.length else None


def plain_values(f: Facts) -> bool | None:
    """`["a.jpg", "b.jpg"]`"""
    if f.has_tensors or f.part.is_private or may_be_a_setting(f.part):
        return None
    could_be_columns = f.is_top and f.columns is not None and (f.holds_tuples or (f.holds_two_texts and f.columns > 1))
    return None if could_be_columns or collated_size(f.part) == f.length else PER_SAMPLE


def few_fields(f: Facts) -> bool | None:
    """`{"views": [first, second]}`, or `[anchors, positives, negatives]`."""
    rows = f.rows if f.has_tensors else f.columns if f.is_top and f.holds_tuples else None
    if rows is None or not f.is_few or _may_be_images(f) or (not f.is_top and len(f.shapes) > 2):
        return None
    if rows == f.length:
        return STRUCTURE if f.is_tuple and f.length == 2 else None
    has_more_fields_than_rows = f.length > 2 and f.length > rows > 0 and (rows > 1 or len(f.shapes) > 1)
    return None if has_more_fields_than_rows and rows != MIXED else STRUCTURE


RULES: tuple[Callable[[Facts], bool | None], ...] = (
    single_graphs,
    records_with_plain_values,
    longer_side,
    lists_of_lists,
    inputs_and_targets,
    beside_values,
    images_and_targets,
    varied_shapes,
    plain_values,
    few_fields,
)


def when_in_doubt(f: Facts) -> bool:
    """The reading to take, with a warning, when no rule answers. Programs rely on these, so they do not change."""
    if f.has_tensors:
        return PER_SAMPLE if _may_be_images(f) else STRUCTURE
    return STRUCTURE if f.part.is_private or f.holds_tuples else PER_SAMPLE


def _may_be_images(f: Facts) -> bool:
    """Tensors of three axes and several sizes, whose first axis may be a few channels, beside another such list."""
    if f.rows is None or f.rows > FEW or f.rows == f.length or f.siblings.with_tensors(f.length) < 2:
        return False
    is_ragged = len(f.shapes) > 1 or (f.length == 1 and f.siblings.records[1] > 0)
    return is_ragged and bool(f.shapes) and all(len(shape) == 3 for shape in f.shapes)
