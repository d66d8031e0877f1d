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
from torch.utils.data import DataLoader

import batchmove as bm
from tests import simdev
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


def score(case, n, only=None):
    from lightning.pytorch.utilities import move_data_to_device
    from lightning.pytorch.utilities.data import extract_batch_size

    everyone, halves = list(range(n)), [list(range((n + 1) // 2)), list(range((n + 1) // 2, n))]

    def fresh():
        return case.make(everyone)

    def look(batch):
        try:
            return snap(case.view(batch))
        except ValueError as error:  # it came back without complaint, but its own library cannot read it
            return {"": f"corrupt: {error}"}

    truth, results, copies = look(fresh()), {}, {}
    assert not differences(case, look(fresh()), truth), differences(case, look(fresh()), truth)

    def converts(operation, name=None, times=1, **expected):
        def check():
            for _ in range(times):
                batch = fresh()
                simdev.reset()
                result = operation(batch)
                torch.accelerator.synchronize()
                copies[name] = simdev.stats()["h2d"]
            changed = [f"INPUT CHANGED {text}" for text in differences(case, look(batch), truth)]
            retyped = [f"a {type(result).__name__} came back"] if type(result) is not type(batch) else []
            return retyped + differences(case, look(result), truth, **expected) + changed[:1]

        return check

    def sized(count):
        return lambda: [f"{size} for {case.size or n}"] if (size := count(fresh())) != (case.size or n) else []

    def split(**options):
        batch = fresh()
        shards = bm.split(batch, 2, **options)
        if len(shards) != 2:
            return [f"{len(shards)} shard"]
        found = [
            f"shard {k} {text}"
            for k in (0, 1)
            for text in differences(case, look(shards[k]), look(case.make(halves[k])))
        ]
        return found + [f"INPUT CHANGED {text}" for text in differences(case, look(batch), truth)]

    def advised():
        """Follow each refusal's first suggestion, as a user would."""
        dims = {}
        for _ in range(12):
            try:
                return [f"with dims={dims}: {text}" for text in split(dims=dims)[:1]]
            except bm.BatchMoveError as error:
                if not (rule := re.search(r"dims=(\{.*?\})", str(error), re.S)):
                    raise
                try:
                    dims |= eval(rule[1], {"bm": bm, "batchmove": bm, "Ragged": getattr(bm, "Ragged", None)})
                except SyntaxError:
                    raise SyntaxError(f"the advice is not Python: {rule[1]}") from None
        return split(dims=dims)

    def through(wrap):
        def check():
            loader = DataLoader(
                everyone,
                batch_size=n,
                num_workers=1,
                collate_fn=wrap(case.make),
                timeout=90,
                multiprocessing_context="fork",
            )
            return differences(case, look(next(iter(loader))), truth)

        return check

    def prefetch():
        simdev.reset()
        return [
            text
            for batch in bm.Prefetcher([fresh() for _ in range(3)], "sim:0")
            for text in differences(case, look(batch), truth, device="sim")
        ]

    def describe():
        results["text"] = "", bm.describe(fresh())

    checks = {
        "meta": converts(lambda b: bm.move(b, "meta"), device="meta"),
        "sim": converts(functools.partial(bm.Mover(), device="sim:0"), "bm", times=4, device="sim"),
        "pin": converts(bm.pin, pinned=True),
        "cast": converts(lambda b: bm.move(b, "cpu", dtype=torch.float16), dtype=torch.float16),
        "size": sized(bm.batch_size),
        "split": split,
        "advice": advised,
        "concat": lambda: differences(case, look(bm.concat([case.make(half) for half in halves])), truth),
        "undo": lambda: differences(case, look(bm.concat(bm.split(fresh(), 2))), truth),
        "worker": through(bm.PackedCollate),
        "prefetch": prefetch,
        "describe": describe,
        "L.meta": converts(lambda b: move_data_to_device(b, torch.device("meta")), device="meta"),
        "L.sim": converts(lambda b: move_data_to_device(b, torch.device("sim:0")), "L", device="sim"),
        "L.size": sized(extract_batch_size),
    }
    said = []
    for name, check in checks.items():

        def was(op):
            return results.get(op, ("",))[0]

        if (
            (only and name not in only)
            or (name == "advice" and was("split") != "refused")
            or (name == "undo" and was("split") != "ok")
        ):
            continue
        if (name == "worker" and not case.worker) or (name == "concat" and not case.splits):
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results[name] = attempt(check, case.soft)
        ours = [f"{name}: {w.message}" for w in caught if issubclass(w.category, bm.BatchMoveWarning)]
        said += ours
        if ours and was(name) == "WRONG":
            results[name] = "warned", results[name][1]
        if (
            name == "worker"
            and was(name) != "ok"
            and (stock := attempt(through(lambda make: make), case.soft))[0] != "ok"
        ):
            results[name] = "n/a", f"ours: {results[name]}; stock DataLoader: {stock}"
    if results.get("pin", "-")[0] == "CRASH" and "NYI" in results["pin"][1]:
        results["pin"] = "n/a", results["pin"][1]  # torch itself cannot pin it
    for op in ("meta", "sim"):  # the stand-in, not the mover, is at fault if both die in the same place
        if results.get(op, "-")[0] == "CRASH" and results[op] == results.get(f"L.{op}"):
            results[op] = results[f"L.{op}"] = "n/a", results[op][1]
            if op == "sim" and "prefetch" in results:
                results["prefetch"] = results[op]
    return {"results": results, "copies": [copies.get("bm"), copies.get("L")], "warnings": list(dict.fromkeys(said))}
