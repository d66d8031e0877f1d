import collections.abc
import weakref

import numpy as np
import pytest
import torch

import batchmove as bm
from tests.helpers import Plain, t, text_batch
from tests.move.test_own_to import sentences


def line(text, path):
    return next(" ".join(row.split()) for row in text.splitlines() if row.split()[0] == path)


def test_paths_types_shapes_and_handlers():
    text = bm.describe(text_batch(5), keep=["text.1"])
    assert line(text, "batch") == "batch Batch handler: torchtext"
    assert line(text, "text.0") == "text.0 Tensor [8, 5] int64 cpu 320 B"
    assert line(text, "text.1").endswith("stays: a keep rule")


def test_what_stays_and_why(registry):
    class Choosy(Plain):
        def to(self, device):
            return Choosy(x=self.x.to(device), lengths=self.lengths)

    class Handle(Plain):
        def __del__(self):
            pass

    class Named(Plain):
        pass

    registry.register(Named, bm.Fields("x"))
    batch = {"own": Choosy(x=t(1), lengths=t(1)), "file": Handle(x=t(1)), "named": Named(x=t(1), other=t(1))}
    text = bm.describe(batch | {"array": np.ones(2), "model": torch.nn.Linear(1, 1)}, registry=registry)
    reasons = {
        "own.lengths": "Choosy.to",
        "file.x": "__del__",
        "named.other": "Fields",
        "array": "NumPy",
        "model": "shared",
    }
    assert all("stays" in line(text, path) and reason in line(text, path) for path, reason in reasons.items())
    assert "stays" not in line(text, "own.x") + line(text, "named.x")
    assert "stays" in line(bm.describe(bm.move(batch["own"], "meta")), "lengths")


def test_long_lists_are_folded_but_not_the_odd_one_out():
    batch = {"items": [{"x": t(2).to("cpu" if i == 700 else "meta")} for i in range(1000)], "words": ["a"] * 5000}
    text = bm.describe(batch)
    assert len(text.splitlines()) < 20 and "cpu" in line(text, "items.700.x") and "996 more" in text


def test_control_characters_are_escaped():
    text = bm.describe({"a\x1b[2J\nb": t(1), "text": "\x07\u202e", ("t\r",): ["\x1b"]})
    assert all(row.isprintable() for row in text.split("\n")) and r"a\x1b[2J\nb" in text


def test_describing_does_not_move_a_module_that_a_to_would():
    class Holder(Plain):
        def to(self, device):
            self.model.to(device)

    batch = Holder(model=torch.nn.Linear(1, 1))
    assert "shared state" in bm.describe(batch) and batch.model.weight.is_cpu


class Sulky:
    """Raises whatever it is asked."""

    fields = ("broken",)

    def __init__(self):
        object.__setattr__(self, "x", t(2))

    def refuse(self, *arguments, **keywords):
        raise RuntimeError("go away")

    broken = __class__ = property(refuse)
    __len__ = __iter__ = __getitem__ = __getattr__ = __repr__ = __bool__ = __eq__ = refuse
    __hash__ = object.__hash__


class SulkyList(Sulky, list):
    pass


class SulkyMapping(Sulky, collections.abc.Mapping):
    pass


class SulkyMover(Sulky):
    to = Sulky.refuse


@pytest.mark.parametrize("cls", [Sulky, SulkyList, SulkyMapping, SulkyMover])
@pytest.mark.parametrize("options", [{}, {"keep": ["part"]}, {"dtype": torch.float16}])
def test_an_object_that_raises_at_everything_is_shown_as_it_is_stored(cls, options):
    text = bm.describe({"part": cls(), "list": [cls(), 1]}, **options)
    assert cls.__name__ in line(text, "part") and "[2] float32" in line(text, "part.x")
    assert "[2] float32" in line(text, "list.0.x")


def test_a_handler_that_raises_is_named(registry):
    registry.register(Plain, bm.Fields("absent"))
    text = bm.describe({"part": Plain(x=t(2))}, registry=registry)
    assert "could not look into it" in line(text, "part") and "'absent'" in text and "[2]" in line(text, "part.x")


def test_tensors_keys_and_proxies_that_cannot_be_read():
    batch = {"lazy": torch.nn.UninitializedParameter(), "dead": weakref.proxy(Plain()), Sulky(): t(1), "x": t(2)}
    text = bm.describe(batch)
    assert "raises" in line(text, "lazy") and "[2]" in line(text, "x") and text.splitlines()[-1].startswith("3 tensors")


def test_links_to_other_samples_are_not_followed():
    text = bm.describe(sentences(2000)[1000:1002])
    assert "not opened" in line(text, "0.next") and "stays" not in text and "1.tokens.1.vectors.word" in text
    assert text.splitlines()[-1].startswith("4 tensors")


def test_a_type_that_makes_new_parts_for_ever_ends():
    class Endless:
        fields = ("more",)
        more = property(lambda self: Endless())

    assert bm.describe({"x": t(2), "endless": Endless()}).splitlines()[-1].startswith("at least 1 tensor")
