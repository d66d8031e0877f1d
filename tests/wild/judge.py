"""Run every operation on one case, for batchmove and (as "L.") for Lightning.

| Verdict | Meaning |
| --- | --- |
| ok | Right |
| WRONG, warned | Wrong, without or with a warning |
| lossy | The values are right, but a type or a cache is gone |
| unsplit | One shard came back |
| mutates | Right, but the input changed |
| refused, CRASH | A `BatchMoveError`; any other error |
| n/a | The library's own `.to`, or a stock DataLoader, fails here too |
"""

import functools
import re
import traceback
import warnings

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader

import batchmove as bm
from tests import simdev
from tests.wild.case import LENGTHS
from tests.wild.compare import differences, snap


def attempt(check, soft):
    try:
        found = check()
    except bm.BatchMoveError as error:
        return "refused", str(error)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(where.filename.split('/')[-2:])}:{where.lineno}"
        return "CRASH", f"{type(error).__name__}: {str(error).strip()[-200:]} ({place})"
    if not found:
        return "ok", ""
    if found == ["1 shard"]:
        return "unsplit", ""
    if all(re.search(soft, text) for text in found):
        return "lossy", found[0]
    return "mutates" if found[0].startswith("INPUT") else "WRONG", f"[{len(found)}] " + "; ".join(found[:3])


class Checks:
    """Each check returns the differences from the truth."""

    def __init__(self, case, n):
        self.case, self.n, self.copies = case, n, {}
        self.halves = [list(range((n + 1) // 2)), list(range((n + 1) // 2, n))]
        self.truth = self.look(self.fresh())
        assert not self.against_truth(self.fresh()), "the library does not collate the same batch twice"

    def fresh(self):
        return self.case.make(list(range(self.n)))

    def look(self, batch):
        try:
            return snap(self.case.view(batch))
        except ValueError as error:  # it came back without complaint, but its own library cannot read it
            return {"": f"corrupt: {error}"}

    def against_truth(self, batch, **expected):
        return differences(self.case, self.look(batch), self.truth, **expected)

    def changes_to(self, batch):
        return [f"INPUT CHANGED {text}" for text in self.against_truth(batch)[:1]]

    def converted(self, operation, name=None, times=1, **expected):
        for _ in range(times):
            batch = self.fresh()
            simdev.reset()
            result = operation(batch)
            torch.accelerator.synchronize()
            self.copies[name] = simdev.stats()["h2d"]
        retyped = [f"a {type(result).__name__} came back"] if type(result) is not type(batch) else []
        return retyped + self.against_truth(result, **expected) + self.changes_to(batch)

    def counted(self, count):
        size, wanted = count(self.fresh()), self.case.size or self.n
        return [] if size == wanted else [f"{size} for {wanted}"]

    def split(self, **options):
        shards = bm.split(batch := self.fresh(), 2, **options)
        if len(shards) != 2:
            return [f"{len(shards)} shard"]
        pairs = [(self.look(shards[k]), self.look(self.case.make(self.halves[k]))) for k in (0, 1)]
        found = [f"shard {k} {text}" for k, pair in enumerate(pairs) for text in differences(self.case, *pair)]
        return found + self.changes_to(batch)

    def advised(self):
        """Follow the refusal's advice, as a user would."""
        dims = bm.infer_dims(self.case.make, range(len(LENGTHS)))
        return [f"with dims={dims}: {text}" for text in self.split(dims=dims)[:1]]

    def through_a_worker(self, wrap):
        options = {"num_workers": 1, "timeout": 90, "multiprocessing_context": "fork"}
        loader = DataLoader(range(self.n), self.n, collate_fn=wrap(self.case.make), **options)
        return self.against_truth(next(iter(loader)))

    def prefetched(self):
        simdev.reset()
        batches = bm.Prefetcher([self.fresh() for _ in range(3)], "sim:0", mover=bm.Mover())  # a Mover warns once
        return [text for batch in batches for text in self.against_truth(batch, device="sim")]

    def by_name(self):
        def lightning(device):
            return functools.partial(move_data_to_device, device=torch.device(device))

        return {
            "meta": lambda: self.converted(functools.partial(bm.move, device="meta"), device="meta"),
            "sim": lambda: self.converted(functools.partial(bm.Mover(), device="sim:0"), "bm", 4, device="sim"),
            "pin": lambda: self.converted(bm.pin, pinned=True),
            "cast": lambda: self.converted(lambda batch: bm.move(batch, "cpu", dtype=torch.half), dtype=torch.half),
            "size": lambda: self.counted(bm.batch_size),
            "split": self.split,
            "advice": self.advised,
            "concat": lambda: self.against_truth(bm.concat([self.case.make(half) for half in self.halves])),
            "undo": lambda: self.against_truth(bm.concat(bm.split(self.fresh(), 2))),
            "worker": lambda: self.through_a_worker(bm.PackedCollate),
            "prefetch": self.prefetched,
            "describe": lambda: [] if bm.describe(self.fresh()) else ["it is empty"],
            "L.meta": lambda: self.converted(lightning("meta"), device="meta"),
            "L.sim": lambda: self.converted(lightning("sim:0"), "L", device="sim"),
            "L.size": lambda: self.counted(extract_batch_size),
        }


def score(case, n, only=None):
    checks, results, said = Checks(case, n), {}, []
    for name, check in checks.by_name().items():
        split = results.get("split", "-")[0]
        applies = {"advice": split == "refused", "undo": split == "ok", "worker": case.worker, "concat": case.splits}
        if (only and name not in only) or not applies.get(name, True):
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            verdict, detail = attempt(check, case.soft)
        ours = [f"{name}: {w.message}" for w in caught if issubclass(w.category, bm.BatchMoveWarning)]
        results[name] = "warned" if ours and verdict == "WRONG" else verdict, detail
        said += ours
    excuse_what_others_fail_too(results, checks)
    copies = [checks.copies.get("bm"), checks.copies.get("L")]
    return {"results": results, "copies": copies, "warnings": list(dict.fromkeys(said))}


def excuse_what_others_fail_too(results, checks):
    excused = []
    if results.get("worker", ("ok",))[0] != "ok":
        stock = attempt(lambda: checks.through_a_worker(lambda collate: collate), checks.case.soft)
        excused += ["worker"] if stock[0] != "ok" else []
    if results.get("pin", "-")[0] == "CRASH" and "NYI" in results["pin"][1]:
        excused.append("pin")
    for name, others in (("meta", ["L.meta"]), ("sim", ["L.sim", "prefetch"])):
        if results.get(name, "-")[0] == "CRASH" and results[name] == results.get(others[0]):
            excused += [name, *others]
    results.update({name: ("n/a", results[name][1]) for name in excused if name in results})
