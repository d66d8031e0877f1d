"""Find the `dims` rules for a collate function's batches, from the experiments in `probes.py`.

For each part, the rules are tried from the plainest on: an axis, a `Ragged` rule, and last one with a lengths function.
A rule is taken only if it gives the part's size in every probe, and cuts every probe into the same pieces. Of a part
that is random only the sizes can be checked. No name is ever a clue.
"""

import ast
import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchmove._core.errors import BatchMoveError
from batchmove._core.handler import Along, Samples
from batchmove._core.paths import Path, as_pattern, has_pattern, show, some
from batchmove._core.ragged import LengthsFunction, Ragged
from batchmove._split import checks, ragged
from batchmove._split.layout import Part
from batchmove._split.probes import Probe, Prober

Dims = dict[Any, int | Ragged | None]
_DOES_NOT_APPLY = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class _Candidate(NamedTuple):
    """A rule that is tried for the part at `path`."""

    path: Path
    axis: int
    rule: Ragged = Ragged(each=1)
    key: Path | None = None

    def rows(self, probe: Probe) -> ragged.RowMap | None:
        """Where it puts each sample's rows. `None` if that does not account for the part."""
        part, rule = probe.part(self.path, Along(self.axis)), self.rule
        with contextlib.suppress(*_DOES_NOT_APPLY):
            key = rule.lengths(probe.batch) if callable(rule.lengths) else probe.part(self.key or ()).obj
            rows = ragged.row_map(rule, key, probe.size, part)
            is_a_permutation = rows.order is not None and set(np.diff(rows.starts)) == {1}  # as from sorting: no index
            if len(rows.starts) != probe.size + 1 or is_a_permutation:
                return None
            if self.key == self.path and rule.index is None:  # offsets and ends have no rows of their own
                return rows if rule.ends is not None or len(key) > probe.size else None
            return rows if ragged.shape_of(part)[self.axis] == rows.starts[-1] else None
        return None

    def counts(self, probe: Probe) -> list[Any]:
        rows = self.rows(probe)
        return np.diff(rows.starts).tolist() if rows else []

    def pieces(self, probe: Probe) -> list[Any]:
        """What each sample's shard would have of the part."""
        rows, is_the_key = self.rows(probe), self.key == self.path
        if rows is None or (is_the_key and self.rule.column is None):
            return self.counts(probe)
        pieces = ragged.take_rows(probe.part(self.path), self.axis, rows, range(probe.size + 1))
        return [ragged.shifted(piece, -n, self.rule.column) if is_the_key else piece for n, piece in enumerate(pieces)]

    def owners(self, probe: Probe) -> tuple[Any, ...]:
        """Equal for two candidates that give each row to the same sample."""
        starts, order = self.rows(probe) or ((), None)
        return *starts, None if order is None else tuple(order.tolist())


class Inference:
    """One search for the rules: find the candidates that pass for each part, and then choose one of them."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._first = prober, prober.trials[0].base
        self._shared: list[Path] = []
        self._fitting: dict[Path, list[_Candidate]] = {}
        """For each part that is not shared, the candidates that passed."""
        self._lists_of_fields: dict[Path, bool] = {}
        """Each with whether its length varies."""

    def run(self) -> Dims:
        """The rules, as a dict for `dims`. It raises, with the paths, if some part has none."""
        self._visit(())
        narrowed = {path: self._narrowed_by_a_change(fitting) for path, fitting in self._fitting.items()}
        chosen = {path: choice for path in narrowed if (choice := self._choose(narrowed[path], narrowed))}
        # Offsets that leave out the total fit no rule alone, but are renumbered with the rows that they divide.
        offsets = {choice.key for choice in chosen.values() if choice.rule.offsets is not None}
        rules = self._rules(chosen)
        lost = [path for path in self._fitting if path not in chosen and path not in offsets]
        lost += [path for path in rules if not has_pattern(path)]
        lost += self._from_other_samples(chosen)
        for path, length_varies in reversed(self._lists_of_fields.items()):
            keeps_its_numbers = not path and not length_varies  # so that they also fit a call `model(*batch)`
            if not keeps_its_numbers and not _use_a_wildcard(rules, path) and length_varies:
                lost.append(path)
        dims = {_pattern(path): rule for path, rule in rules.items()}
        if not lost:
            return dims
        names = some([show(path) for path in lost], 6)
        cause = (
            f"no rule describes {names}. Such a part is not what each sample would give alone, as with edges that "
            "point at other rows or a total over the batch; or nothing in the batch says whose its rows are. Add each "
            "sample's number of rows to the batch, or register a Handler with size, take and concat."
        )
        if all(self._fitting.get(path) and path not in chosen for path in lost):
            cause = f"several rules fit {names}. Give samples that differ more, or write that rule yourself."
        raise BatchMoveError(f"cannot infer dims: {cause}\nThe rules for the other parts are {dims!r:.600}.")

    def _from_other_samples(self, chosen: Mapping[Path, _Candidate]) -> list[Path]:
        """Parts whose pieces are right one by one, but do not stay together, as with `negatives = x.roll(1, 0)`."""
        prober, trial = self._prober, self._prober.trials[0]
        partners = [set(range(trial.again.size)) for _ in range(trial.base.size)]  # each sample's place in `again`
        for path, choice in chosen.items():
            is_in_both = trial.base.part(path).shape is not None and trial.again.part(path).shape is not None
            if not is_in_both or prober.is_random(path):
                continue
            base, again = choice.pieces(trial.base), choice.pieces(trial.again)
            if (len(base), len(again)) == (trial.base.size, trial.again.size):
                pairs = zip(base, partners, strict=True)
                partners = [{n for n in places if prober.same(piece, again[n])} for piece, places in pairs]
            if not all(partners):
                return [path]
        return []

    def _rules(self, chosen: Mapping[Path, _Candidate]) -> dict[Path, int | Ragged | None]:
        keys = {choice.key for path, choice in chosen.items() if choice.key != path and choice.rule.lengths is None}
        rules: dict[Path, int | Ragged | None] = {}
        for path, choice in chosen.items():
            if path not in keys:  # an index needs no rule of its own
                rules[path] = choice.axis if choice.rule.each == 1 else choice.rule
            axes_before = {size for probe in self._having(path) for size in _shape(probe, path)[: choice.axis]}
            if choice.rule.each != 1 and axes_before - {1}:  # flat rows take such an axis from their container
                rules.setdefault(path[:-1], choice.axis)
        return rules | dict.fromkeys(self._shared)

    def _having(self, path: Path) -> list[Probe]:
        return [probe for probe in self._prober.probes if probe.part(path).obj is not None]

    def _visit(self, path: Path) -> None:
        """Sort each part at or below `path` into those that are shared and those that are cut."""
        prober, probes = self._prober, self._having(path)
        if not probes:
            return
        parts, keys = [probe.part(path) for probe in probes], [probe.children(path).keys() for probe in probes]
        first, is_always_there = parts[0], len(probes) == len(prober.probes)
        is_a_list, has_rows = first.handler.items(first.obj) is not None, _has_rows(first)
        grows = any(len(trial.base.children(path)) != len(trial.again.children(path)) for trial in prober.trials)
        changes_type = len({type(part.obj) for part in parts}) > 1 and any(map(_has_rows, parts))
        if changes_type or all(0 in (part.shape or ()) for part in parts):  # flat rows, perhaps, that none here has
            self._fitting[path] = []
        elif not any(keys) or (is_a_list and grows):
            fitting = self._passing(path, probes, is_always_there) if has_rows else []
            if fitting or not (is_always_there and prober.is_shared(path)):
                self._fitting[path] = fitting
            elif (has_rows and not is_a_list) or checks.may_follow_the_size(path, first.obj):
                self._shared.append(path)  # a number needs no rule, and without one `concat` still compares it
        elif is_always_there and prober.follows_the_padding(path):
            self._shared.append(path)
        else:
            cut_so_far = len(self._fitting)
            for key in dict.fromkeys(itertools.chain(*keys)):
                self._visit((*path, key))
            if is_a_list and len(self._fitting) == cut_so_far:
                self._shared.append(path)
            elif is_a_list:
                self._lists_of_fields[path] = any(one != keys[0] for one in keys)

    def _passing(self, path: Path, probes: list[Probe], may_be_flat: bool) -> list[_Candidate]:
        """A part that some batches lack may not be flat, since a shard with no rows would have to lose it."""
        shape = _shape(probes[0], path)
        tiers: list[Iterator[_Candidate]] = [(_Candidate(path, axis) for axis in range(len(shape)))]
        if may_be_flat:
            tiers += [_ragged_rules(self._first, path, self._keys), _function_rules(self._first, path, self._keys)]
        for tier in tiers:
            sized = [one for one in tier if all(map(one.rows, probes))]
            is_cut_by_its_handler = probes[0].part(path).shape is None and not probes[0].children(path)
            if sized and sized[0].rule.each == 1 and is_cut_by_its_handler:
                return sized
            right = [one for one in sized if self._prober.cuts_alike(one.pieces)]
            if right := right or [one for one in sized if self._may_fit_a_random_part(one, probes)]:
                return right
        return []

    @functools.cached_property
    def _keys(self) -> list[Part]:
        """The tensors, arrays and lists of integers, any of which may say whose rows are whose."""
        keys, paths, again = [], list[Path]([()]), self._prober.trials[0].again
        for path in paths:
            part, children = self._first.part(path), self._first.children(path)
            if children.keys() == again.children(path).keys():
                paths += [(*path, key) for key in children]
            if has_pattern(path) and (part.shape or set(map(type, children.values())) in ({int}, {bool})):
                keys.append(part)
        return keys

    def _may_fit_a_random_part(self, candidate: _Candidate, probes: list[Probe]) -> bool:
        path = candidate.path
        if not self._prober.is_random(path) or (candidate.key != path and self._prober.points_at_rows(path)):
            return False
        if self._prober.cuts_alike(candidate.counts):
            return True
        # Even the numbers of rows are random. So the key must be sorted, and must give their total by itself.
        lacks_the_total = candidate.rule.offsets and _shape(probes[0], candidate.key or ()) == (probes[0].size,)
        return not lacks_the_total and all(rows and rows.order is None for rows in map(candidate.rows, probes))

    def _cut_alike(self, candidates: list[_Candidate]) -> bool:
        return len({(one.axis, one.owners(self._first)) for one in candidates}) == 1

    def _narrowed_by_a_change(self, fitting: list[_Candidate]) -> list[_Candidate]:
        """Random rows fit both `each` and `blocks`. But under one seed, changing a sample changes only its own rows."""
        if not fitting or self._cut_alike(fitting):
            return fitting
        prober, (sample, *others) = self._prober, self._first.samples
        for changed in (prober.copy(sample, mirrored=True), *others):
            before, after = (prober.try_to_collate([sample] * 3 + [last], seed=0) for last in (sample, changed))
            if before and after:
                are_same = {one: list(map(prober.same, one.pieces(before), one.pieces(after))) for one in fitting}
                if self._cut_alike(left := [one for one in fitting if are_same[one].count(False) == 1]):
                    return left
        return fitting

    def _choose(self, fitting: list[_Candidate], others: Mapping[Path, list[_Candidate]]) -> _Candidate | None:
        """A part whose rows all look the same goes with another that has as many, as a mask does with its tokens."""
        if fitting and not self._cut_alike(fitting):
            known = {theirs[0].owners(self._first) for theirs in others.values() if self._cut_alike(theirs)}
            fitting = [one for one in fitting if one.owners(self._first) in known]
        return fitting[0] if self._cut_alike(fitting) else None


def _ragged_rules(probe: Probe, path: Path, keys: Sequence[Part]) -> Iterator[_Candidate]:
    """A key that is in the batch comes before `each`, since it also holds for samples that are less alike."""
    rules: list[tuple[Ragged, Path | None]] = []
    for form, key in itertools.product(("index", "offsets", "ends", "lengths"), keys):
        if form != "lengths" and str(getattr(key.obj, "dtype", "")).endswith("bool"):
            continue
        is_a_matrix = form == "index" and len(key.shape or ()) == 2 and key.obj.shape[1] > 1
        for column in (None, 0, 1, -1) if is_a_matrix else (None,):
            rules.append((Ragged(**{form: _pattern(key.path)}, column=column), key.path))
    # Of the keys, only an index may itself have its rows on a later axis, as with the shape (1, total).
    on_any_axis = [(rule, key) for rule, key in rules if key != path or rule == Ragged(index=_pattern(path))]
    for axis, rows in enumerate(_shape(probe, path)):
        yield from (_Candidate(path, axis, rule, key) for rule, key in (on_any_axis if axis else rules))
        if (each := rows // probe.size) > 1:
            yield from (_Candidate(path, axis, rule) for rule in (Ragged(each=each), Ragged(blocks=each)))


def _function_rules(probe: Probe, path: Path, keys: Sequence[Part]) -> Iterator[_Candidate]:
    """Lengths that the batch implies, as they are, or scaled or shifted so that they add up to the part's rows."""
    for source, (axis, rows) in itertools.product(_implied_lengths(probe, keys), enumerate(_shape(probe, path))):
        with contextlib.suppress(*_DOES_NOT_APPLY):
            total = int(sum(LengthsFunction(source)(probe.batch)))
            shift = f" {'+' if rows > total else '-'} {abs(rows - total) // probe.size}"
            for ending in [""] if rows == total else [f" * {rows // total}", f" // {total // rows}", shift]:
                yield _Candidate(path, axis, Ragged(lengths=LengthsFunction(source + ending)))


def _implied_lengths(probe: Probe, keys: Sequence[Part]) -> Iterator[str]:
    """Python for the ways in which batches imply each sample's number of rows."""
    arrays = {_source_of(probe, key.path): key.obj for key in keys if key.shape and len(key.shape) <= 2}
    vectors = [source for source, array in arrays.items() if array.shape == (probe.size,)]
    for source, array in arrays.items():
        if source in vectors:
            yield from (source, f"{source} ** 2", f"({source} == 0)")
        elif len(array) != probe.size:  # positions that restart with each sample
            yield f"{source}.eq(0).flatten().cumsum(0).bincount()[1:]"
        else:  # a grid; a mask; or tokens, with one for each image
            yield from (f"{source}.prod(1)", f"{source}[:, 0]", f"{source}[:, 1]")
            with contextlib.suppress(*_DOES_NOT_APPLY):
                values, counts = torch.as_tensor(array).long().unique(return_counts=True)
                for value in values[counts.argsort(descending=True)[:3]].tolist():
                    yield from (f"({source} {test} {value}).sum(1)" for test in ("==", "!="))
        total = "part.prod(1).sum()" if array.ndim == 2 else "part.sum()"  # a grid for each of a sample's images
        yield from (f"[int({total}) for part in {source}.split({vector}.tolist())]" for vector in vectors)


def _source_of(probe: Probe, path: Path) -> str:
    """Python for the part at `path`, such as `batch['images'].grid`. A key is data, and so is always quoted."""
    source = "batch"
    for depth, step in enumerate(path):
        if isinstance(probe.part(path[:depth]).obj, Mapping) or not isinstance(step, str):
            source += f"[{step if type(step) in (str, int) else None!r}]"
        else:
            source = f"{source}.{step}" if step.isidentifier() else f"getattr({source}, {step!r})"
    return source


def _use_a_wildcard(rules: dict[Path, Any], path: Path) -> bool:
    """Put `path.*` in place of `path.0`, `path.1` and so on, if all the items have the same axes."""
    depth, by_item = len(path), dict[Any, dict[Path, Any]]()
    for inner, rule in rules.items():
        if inner[:depth] == path and len(inner) > depth:
            by_item.setdefault(inner[depth], {})[inner[depth + 1 :]] = rule
    first, *others = by_item.values() or [{}]
    if not others or any(other != first for other in others) or set(map(type, first.values())) != {int}:
        return False
    for item, below in itertools.product(by_item, first):
        del rules[*path, item, *below]
    rules |= {(*path, "*", *below): rule for below, rule in first.items()}
    return True


def _pattern(path: Path) -> Any:
    return ast.literal_eval(as_pattern(path))


def _shape(probe: Probe, path: Path) -> tuple[int, ...]:
    return ragged.shape_of(probe.part(path))


def _has_rows(part: Part) -> bool:
    has_its_own = part.handler.samples(part.obj, part.along) in (Samples.OWN, Samples.OWN_OR_SHARED)
    return has_its_own or part.handler.items(part.obj) is not None
