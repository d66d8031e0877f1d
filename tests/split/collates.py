"""Collate functions of the kinds that training code has, each with the rules that describe it."""

import types

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate
from torch_geometric.data import Batch

from batchmove import Ragged
from tests.helpers import Frozen, graph


def sample(number):
    random = torch.Generator().manual_seed(number)

    def count(low, high):
        return int(torch.randint(low, high + 1, (), generator=random))

    def text():
        return torch.randint(4, 999, (count(2, 12),), generator=random)

    boxes, (height, width) = count(0, 4), (count(1, 3), count(1, 3))
    return {
        "id": number,
        "name": f"s{number}",
        "image": torch.rand(3, 4, 4, generator=random),
        "view": torch.rand(3, 4, 4, generator=random),
        "text": text(),
        "reply": text(),
        "passages": [text() for _ in range(3)],
        "boxes": torch.rand(boxes, 4, generator=random),
        "grid": torch.tensor([1, height, width]),
        "patches": torch.rand(height * width, 2, generator=random),
        "edges": torch.randint(2, (2, count(1, 5)), generator=random),
    }


def column(samples, key):
    return [one[key] for one in samples]


def stack(samples, key):
    return default_collate(column(samples, key))


def cat(samples, key):
    return torch.cat(column(samples, key))


def lengths(samples, key):
    return torch.tensor([len(one[key]) for one in samples])


def padded(texts, **options):
    return pad_sequence(texts, batch_first=True, **options)


def owners(samples, key):
    return torch.repeat_interleave(lengths(samples, key))


def longest_first(samples):
    samples.sort(key=lambda one: -len(one["text"]))
    return (pad_sequence(column(samples, "text")), lengths(samples, "text").tolist()), stack(samples, "id")


def padding_in_place(samples):
    longest = max(len(one["text"]) for one in samples)
    for one in samples:
        one["text"].resize_(longest)[len(one.pop("reply")) :] = 0
    return {"text": stack(samples, "text")}


def transformer(samples):
    prompts, replies = padded(column(samples, "text"), padding_side="left"), padded(column(samples, "reply"))
    ids = torch.cat([prompts, replies], 1)
    causal = torch.ones(ids.shape[1], ids.shape[1]).tril()
    return types.SimpleNamespace(ids=ids, share=(ids != 0).float().mean(1), causal=causal, width=prompts.shape[1])


def packed(samples):
    counts = lengths(samples, "text")
    return {"ids": cat(samples, "text")[None], "cu": pad(counts.cumsum(0), (1, 0)), "longest": int(counts.max())}


def positions(samples):
    return {"ids": cat(samples, "text")[None], "at": torch.cat([torch.arange(len(s["text"])) for s in samples])[None]}


def pairs(samples):
    ids = padded(column(samples, "text") + column(samples, "reply"))
    return {"ids": ids, "ones": torch.ones(len(ids))}


def passages(samples):
    return padded([text for one in samples for text in one["passages"]])


def yolo(samples):
    return stack(samples, "image"), torch.cat([owners(samples, "boxes")[:, None], cat(samples, "boxes")], 1)


def bags(samples):
    counts = lengths(samples, "text")
    return stack(samples, "id"), cat(samples, "text"), counts.cumsum(0) - counts


def jitter(image):
    return image + torch.randn_like(image) * np.random.rand()


def masked(samples):
    ids = padded(column(samples, "text"))
    return {"ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 3), "rate": float(np.random.rand())}


def dropout(samples):
    kept = [{"text": one["text"][torch.rand(len(one["text"])) < 0.7]} for one in samples]
    return {"id": stack(samples, "id"), "text": cat(kept, "text"), "batch": owners(kept, "text")}


def random_ends(samples):
    batch = dropout(samples)
    return batch["text"], batch["batch"].bincount(minlength=len(samples)).cumsum(0)


# The shards of these can be compared with what the function gives for the same samples.
EXACT = {
    "stacked": (
        lambda s: default_collate([(one["image"], one["id"], one["name"]) for one in s]),
        {"0": 0, "1": 0, "2": 0},
    ),
    "views": (lambda s: {"views": default_collate([[one["image"], one["view"]] for one in s])}, {"views.*": 0}),
    "as they are": (list, {"": 0}),
    "lists": (lambda s: Frozen(tuple(column(s, "boxes")), column(s, "name")), {"x": 0, "y": 0}),
    "constants": (
        lambda s: {"x": stack(s, "image"), "mean": torch.ones(3), "size": (4, 4), "task": "a", "num_samples": 2},
        {"x": 0, "mean": None, "size": None, "num_samples": None},
    ),
    "graphs": (lambda s: {"graphs": Batch.from_data_list([graph(len(one["text"])) for one in s])}, {"graphs": 0}),
    "lengths": (lambda s: (cat(s, "boxes"), lengths(s, "boxes").tolist()), {"0": Ragged(lengths="1"), "1": 0}),
    "an index": (
        lambda s: {"y": stack(s, "id"), "boxes": cat(s, "boxes").numpy(), "at": owners(s, "boxes").float()},
        {"y": 0, "boxes": Ragged(index="at")},
    ),
    "a column": (yolo, {"0": 0, "1": Ragged(index="1", column=0)}),
    "an index in one row": (lambda s: (cat(s, "text")[None], owners(s, "text")[None]), {"0": Ragged(index="1")}),
    "ends": (lambda s: {"x": cat(s, "text"), "to": lengths(s, "text").cumsum(0)}, {"x": Ragged(ends="to")}),
    "offsets with no total": (bags, {"0": 0, "1": Ragged(offsets="2")}),
    "positions as labels": (lambda s: (stack(s, "image"), torch.arange(len(s))), {"0": 0, "1": Ragged(index="1")}),
    "blocks": (lambda s: torch.cat([stack(s, "image"), stack(s, "view")]), {"": Ragged(blocks=2)}),
    "repeated names": (lambda s: [one["name"] for one in s for _ in range(4)], {"": Ragged(each=4)}),
    "awkward keys": (
        lambda s: {"a.b": cat(s, "text"), 7: lengths(s, "text")},
        {("a.b",): Ragged(lengths="7"), "7": 0},
    ),
    "a grid": (lambda s: {"patches": cat(s, "patches"), "grid": stack(s, "grid")}, None),
    "packed with positions": (positions, None),
    "shifted lengths": (lambda s: (torch.cat([one["text"][1:] for one in s]), lengths(s, "text")), None),
}
# These pad to the batch's longest, sort, drop samples or draw.
INEXACT = {
    "time-major": (lambda s: pad_sequence(column(s, "text")), {"": 1}),
    "a list of time steps": (lambda s: {"steps": list(pad_sequence(column(s, "text")))}, {"steps.*": 0}),
    "sorted": (longest_first, {"0.0": 1, "0.1": 0, "1": 0}),
    "dropping": (lambda s: padded([one["text"] for one in s if one["id"] % 3]), {"": 0}),
    "changing its samples": (padding_in_place, {"text": 0}),
    "a transformer's inputs": (transformer, {"ids": 0, "share": 0, "causal": None}),
    "a PackedSequence": (lambda s: {"x": pack_sequence(column(s, "text"), enforce_sorted=False)}, {"x": 0}),
    "packed": (packed, {"ids": Ragged(offsets="cu")}),
    "chosen and rejected": (pairs, {"ids": Ragged(blocks=2), "ones": Ragged(blocks=2)}),
    "passages": (
        lambda s: ({"ids": padded(column(s, "text"))}, {"ids": passages(s)}),
        {"0.ids": 0, "1.ids": Ragged(each=3)},
    ),
    "time-major passages": (lambda s: {"ids": passages(s).T}, {"ids": Ragged(each=3), "": 1}),
    "masked": (masked, {"ids": 0}),
    "random blocks": (lambda s: torch.stack([jitter(one["image"]) for _ in "ab" for one in s]), {"": Ragged(blocks=2)}),
    "random pairs": (lambda s: torch.stack([jitter(one["image"]) for one in s for _ in "ab"]), {"": Ragged(each=2)}),
    "random lengths": (dropout, {"id": 0, "text": Ragged(index="batch")}),
    "random ends": (random_ends, {"0": Ragged(ends="1")}),
    "a canvas": (
        lambda s: {"id": stack(s, "id"), "canvas": stack(s, "grid").amax(0)},
        {"id": 0, "canvas": None},
    ),
    "shuffled": (lambda s: stack(s, "image")[torch.randperm(len(s))], {"": 0}),
}


def edges(samples):
    return torch.cat([one["edges"] + 2 * number for number, one in enumerate(samples)], 1)


# No rule describes what each of these gives.
BEYOND_RULES = {
    "rows with no counts": lambda s: cat(s, "boxes"),
    "edges": edges,
    "random edges": lambda s: edges(s)[:, :1].T.repeat(len(s), 1) + torch.randint(2 * len(s), (len(s), 2)),
    "a sort order": lambda s: lengths(s, "text").argsort(),
    "mixup's partners": lambda s: torch.randperm(len(s)),
    "a total": lambda s: int(lengths(s, "text").sum()),
    "a random total": lambda s: int((torch.rand(len(cat(s, "text"))) < 0.5).sum()),
    "the size": len,
    "a module of rows": lambda s: torch.nn.ParameterList([stack(s, "image")]),
    "the number of different lengths": lambda s: len(lengths(s, "text").unique()),
    "the first sample's": lambda s: s[0]["name"],
    "normalised over the batch": lambda s: stack(s, "image") / stack(s, "image").max(),
    "a matrix of pairs": lambda s: stack(s, "id")[:, None] == stack(s, "id"),
    "a vocabulary": lambda s: cat(s, "text").unique(),
    "rows or None": lambda s: cat(s, "boxes") if lengths(s, "boxes").any() else None,
    "never any rows": lambda s: torch.zeros(0, 4),
}
