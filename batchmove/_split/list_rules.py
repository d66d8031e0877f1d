"""The rules that say whether a list is per sample or structure. docs/splitting.md has a row for each.

A rule is asked only about a list for which both readings make the batch's sizes agree. The first answer stands.
"""

from collections.abc import Callable

from batchmove._split.list_facts import FEW, Facts, PlainValues, collated_size, holds_records, may_be_a_setting

PER_SAMPLE, STRUCTURE = True, False


def single_graphs(facts: Facts) -> bool | None:
    return PER_SAMPLE if facts.holds_graphs and not (facts.is_top and facts.is_tuple) else None


def records_with_plain_values(facts: Facts) -> bool | None:
    """`[(image, 3), (image, 7)]`. A few records that agree on many rows may be batches, unless their numbers differ."""
    if facts.rows is None or (facts.is_top and facts.is_tuple and facts.is_few) or facts.plain_values is None:
        return None
    if not facts.is_few or facts.plain_values is PlainValues.NUMBERS:
        return PER_SAMPLE
    is_a_setting = facts.plain_values is PlainValues.SAME_TEXT and facts.axes != {3}
    may_be_cameras = facts.rows == facts.length and facts.siblings.beside_a_tensor and min(facts.axes, default=0) > 3
    return PER_SAMPLE if facts.rows <= FEW and not (is_a_setting or may_be_cameras) else None


def longer_side(facts: Facts) -> bool | None:
    """Sixteen pairs of strings are sixteen samples, and so are two tuples of sixteen strings."""
    if not facts.is_top and not facts.has_tensors and facts.may_be_collated:
        is_short = (collated_size(facts.part) or 0) <= FEW
        return None if facts.is_few == is_short else is_short
    if not facts.is_top or facts.columns is None or facts.is_few == (facts.columns <= FEW):
        return None
    if not facts.is_few:
        return PER_SAMPLE
    may_be_tokens = not (facts.has_tensors or facts.holds_tuples or facts.holds_two_texts or facts.holds_lists_of_lists)
    return None if may_be_tokens else STRUCTURE


def lists_of_lists(facts: Facts) -> bool | None:
    """`{"boxes": [[a, b], [c, d]]}`, where either this list or those in it must be per sample."""
    must_be_one = facts.has_tensors and not facts.rows_fit
    are_samples = facts.holds_tuples and not facts.holds_lists_of_photos
    return PER_SAMPLE if must_be_one and (not facts.is_top or are_samples or not facts.is_few) else None


def inputs_and_targets(facts: Facts) -> bool | None:
    """The batch is a pair, or a tuple."""
    if not facts.is_top or not (facts.is_tuple or facts.length <= 2) or _may_be_records(facts):
        return None
    are_columns = facts.columns is not None and (facts.holds_tuples or not isinstance(facts.part.items[0], list))
    return STRUCTURE if facts.has_tensors or are_columns or (facts.is_tuple and facts.part.parts) else None


def beside_values(facts: Facts) -> bool | None:
    """Sixteen images beside sixteen prompts; or eight frames of sixteen rows, beside sixteen ids."""
    if not facts.has_tensors or facts.rows == facts.length or facts.values_fit_both_ways:
        return None
    if facts.length in facts.siblings.values and facts.rows not in facts.siblings.strings:
        return PER_SAMPLE if facts.rows not in facts.siblings.values or not facts.is_few else None
    if facts.rows in facts.siblings.strings:
        return STRUCTURE if facts.is_few or facts.length not in facts.siblings.strings else None
    is_confirmed = facts.rows in facts.siblings.values and (facts.rows or 0) > FEW  # a few numbers may be a mean
    return STRUCTURE if is_confirmed and facts.length not in facts.siblings.values else None


def images_and_targets(facts: Facts) -> bool | None:
    """Three RGB images beside three ragged targets; two beside two records of three boxes; or records from `zip`."""
    if facts.rows is None or facts.is_top:
        return None
    if facts.rows == facts.length in facts.siblings.with_other_rows and not facts.siblings.beside_a_tensor:
        return PER_SAMPLE
    if (
        facts.is_tuple
        and holds_records(facts.part)
        and (facts.rows == facts.length or facts.siblings.with_tensors(facts.length) > 1)
    ):
        return PER_SAMPLE
    return PER_SAMPLE if facts.siblings.records[facts.length] and _may_be_images(facts) else None


def varied_shapes(facts: Facts) -> bool | None:
    """Eight clips of `(2, 31)`, `(2, 20)`, `(2, 27)` and so on."""
    if facts.rows is None or len(facts.shapes) < 3:
        return None
    if facts.is_few:
        return PER_SAMPLE if facts.rows < facts.length and _may_be_images(facts) else None
    return PER_SAMPLE if facts.rows <= facts.length and not (facts.is_tuple and facts.stands_alone) else None


def plain_values(facts: Facts) -> bool | None:
    """`["a.jpg", "b.jpg"]`"""
    if facts.has_tensors or facts.part.is_private or may_be_a_setting(facts.part):
        return None
    could_be_columns = (
        facts.is_top
        and facts.columns is not None
        and (facts.holds_tuples or (facts.holds_two_texts and facts.columns > 1))
    )
    could_be_two_texts = facts.holds_two_texts and facts.columns in facts.sizes and (facts.columns or 0) > FEW
    return None if could_be_columns or could_be_two_texts or facts.may_be_collated else PER_SAMPLE


def few_fields(facts: Facts) -> bool | None:
    """`{"views": [first, second]}`, `[anchors, positives, negatives]`, or a tuple such as a model's hidden states."""
    if facts.rows is None:
        are_columns = facts.is_top and facts.holds_tuples and facts.is_few and (facts.columns or 0) > facts.length
        return STRUCTURE if are_columns or (facts.is_top and facts.holds_tuples and facts.columns == 1) else None
    if facts.is_tuple and facts.stands_alone and (facts.rows != facts.length or facts.length == 2):
        return STRUCTURE
    return STRUCTURE if facts.is_few and not _may_be_a_few_samples(facts, facts.rows) else None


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


def when_in_doubt(facts: Facts) -> bool:
    """The reading to take, with a warning, when no rule answers. Programs rely on these, so they do not change."""
    if facts.has_tensors:
        return PER_SAMPLE if _may_be_images(facts) else STRUCTURE
    return STRUCTURE if facts.part.is_private or facts.holds_tuples else PER_SAMPLE


def _may_be_a_few_samples(facts: Facts, rows: int) -> bool:
    is_ragged = len(facts.shapes) > 2 and all(len(shape) <= 3 for shape in facts.shapes)
    if _may_be_images(facts) or _may_be_records(facts) or facts.values_fit_both_ways:
        return True
    if facts.is_top and not facts.is_tuple and 1 < (facts.columns or 0) < facts.length:
        return True  # `[[source, target], [source, target], [source, target]]`
    if facts.is_top:  # three RGB images have as many items as rows; three fields of three samples have too
        return 0 < rows <= facts.length and ((facts.axes == {3} and rows > 1) or (is_ragged and rows < facts.length))
    is_zipped = facts.is_tuple and facts.length > 2 and not facts.stands_alone
    is_square = rows == facts.length and not (facts.is_tuple and rows == 2)
    return is_ragged or is_zipped or is_square or 1 < rows < facts.length


def _may_be_records(facts: Facts) -> bool:
    """Two domains with a name each, or two clips with a file name each; one sample with its label, or one batch."""
    is_one = facts.length == 1 and facts.plain_values is PlainValues.SAME_NUMBERS
    return (
        facts.has_tensors
        and not (facts.is_top and facts.is_tuple)
        and (is_one or facts.plain_values is PlainValues.NAMES)
    )


def _may_be_images(facts: Facts) -> bool:
    """Tensors of three axes and several sizes, whose first axis may be a few channels, beside another such list."""
    if (
        facts.rows is None
        or facts.rows > FEW
        or facts.rows == facts.length
        or facts.siblings.with_tensors(facts.length) < 2
    ):
        return False
    is_ragged = len(facts.shapes) > 1 or (facts.length == 1 and facts.siblings.records[1] > 0)
    return is_ragged and bool(facts.shapes) and all(len(shape) == 3 for shape in facts.shapes)
