"""Ways to collate samples into lists. A right shard is what collating its own samples gives."""

import pathlib

import torch
from torch.utils.data import default_collate


def sample(random, number):
    def rand(*shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(random.getrandbits(32)))

    boxes, words = random.randint(1, 4), random.randint(2, 6)
    return {
        "id": number,
        "name": f"s{number}",
        "path": pathlib.Path(f"{number}.png"),
        "label": random.randint(0, 9),
        "size": (random.randint(5, 99), random.randint(5, 99)),
        "image": rand(3, 8, 8),
        "photo": rand(3, random.randint(5, 9), random.randint(5, 9)),
        "mask": rand(1, random.randint(5, 9), random.randint(5, 9)),
        "ids": list(range(number, number + words)),
        "stereo": rand(2, random.randint(20, 30)),
        "mel": rand(8, random.randint(20, 30)),
        "boxes": rand(boxes, 4),
        "target": {"boxes": rand(boxes, 4), "labels": rand(boxes)},
        "tokens": rand(words),
        "reply": rand(random.randint(2, 4)),
        "words": [f"w{number}_{n}" for n in range(words)],
        "captions": [f"c{number}_{n}" for n in range(5)],
        "pair": (f"q{number}", f"a{number}"),
        "chat": [{"role": "user", "content": f"t{number}_{n}"} for n in range(2)],
        "views": [rand(5), rand(5)],
        "negatives": [rand(5) for _ in range(4)],
    }


def column(samples, key):
    """A list; or for a key such as "+image", a stacked tensor."""
    values = [one[key.lstrip("+")] for one in samples]
    return default_collate(values) if key.startswith("+") else values


def as_dict(*keys):
    return lambda samples: {key.lstrip("+"): column(samples, key) for key in keys}


def as_columns(kind, *keys):
    return lambda samples: kind(column(samples, key) for key in keys)


def as_rows(*keys):
    return lambda samples: [tuple(one[key] for key in keys) for one in samples]


def as_records(*keys):
    return lambda samples: [{key: one[key] for key in keys} for one in samples]


def zipped(*keys):
    return lambda samples: tuple(zip(*as_rows(*keys)(samples), strict=True))


def collated(shape, *keys):
    return lambda samples: default_collate(shape(*keys)(samples))


def bare(key):
    return lambda samples: column(samples, key)


def _texts(kind, samples):
    return kind([s["pair"][side] for s in samples] for side in (0, 1))


FAMILIES = {
    "tensors and names": as_dict("+image", "+label", "name"),
    "collated triple": collated(as_rows, "image", "label", "name"),
    "collated views": collated(as_rows, "views", "label"),
    "collated views and names": collated(as_records, "views", "name"),
    "collated negatives": collated(as_rows, "negatives"),
    "collated captions": collated(as_rows, "image", "captions"),
    "collated captions alone": collated(as_records, "name", "captions"),
    "collated sizes": collated(as_records, "image", "size"),
    "collated pairs": collated(as_rows, "pair", "label"),
    "collated chats": collated(as_records, "label", "chat"),
    "collated chats alone": collated(as_records, "chat"),
    "pairs of strings alone": as_dict("pair"),
    "collated texts": collated(as_rows, "name", "name"),
    "zipped detection": zipped("photo", "target"),
    "zipped detection with ids": zipped("photo", "target", "id"),
    "photos and masks zipped into a list": lambda samples: list(zipped("photo", "mask")(samples)),
    "lists of token ids": as_columns(list, "ids", "ids"),
    "labels and a pair of texts": lambda samples: as_dict("label")(samples) | {"pair": _texts(tuple, samples)},
    "labels and two texts": lambda samples: [[s["label"] for s in samples], _texts(list, samples)],
    "zipped images": zipped("image", "label"),
    "zipped sequences": zipped("tokens", "reply"),
    "zipped texts": zipped("name", "label"),
    "detection lists": as_columns(tuple, "photo", "target"),
    "photos and boxes": as_columns(tuple, "photo", "boxes"),
    "stacked images and targets": as_dict("+image", "target"),
    "stacked images and boxes": as_columns(tuple, "+image", "boxes"),
    "ragged tokens": as_dict("tokens", "+label"),
    "ragged tokens and numbers": as_columns(tuple, "tokens", "label"),
    "sources and targets": as_columns(list, "tokens", "reply"),
    "stereo clips": as_dict("stereo", "+label"),
    "spectrograms and texts": as_dict("mel", "name"),
    "spectrograms and labels": as_dict("mel", "+label"),
    "images and prompts": as_dict("image", "name"),
    "images and labels": as_dict("image", "+label"),
    "lists of negatives": as_dict("+label", "negatives"),
    "words": as_dict("+image", "words"),
    "words and numbers": as_dict("words", "label"),
    "pairs of strings": as_dict("+label", "pair"),
    "captions": as_columns(tuple, "+label", "name", "captions"),
    "sizes": as_dict("+image", "size"),
    "chats": as_dict("+label", "chat"),
    "texts and labels": as_columns(list, "name", "label"),
    "images with labels": as_rows("image", "label"),
    "photos with targets": as_rows("photo", "target"),
    "pairs of sequences": as_rows("tokens", "reply"),
    "texts with labels": as_rows("name", "label"),
    "records": as_records("image", "label", "name"),
    "images with paths": as_rows("image", "path"),
    "images with captions": as_rows("image", "captions"),
    "records with sizes": as_records("image", "size"),
    "records with words": as_records("stereo", "words"),
    "a tuple of records": lambda samples: tuple(as_records("image", "label")(samples)),
    "records of sequences": as_records("tokens", "reply"),
    "only tokens": bare("tokens"),
    "only photos": bare("photo"),
    "only spectrograms": bare("mel"),
    "only names": bare("name"),
    "only words": bare("words"),
    "only pairs": bare("pair"),
    "class names": lambda samples: as_dict("+image")(samples) | {"classes": ["cat", "dog", "bird"]},
    "a size": lambda samples: as_dict("+image")(samples) | {"size": (8, 8)},
}
