"""From Python 3.14 an annotation is evaluated only when it is asked for, so it may name what was never imported."""

import sys

import pytest

import batchmove as bm
from tests.helpers import t

SOURCE = """
import dataclasses
import torch

class Movable:
    def __init__(self, x): self.x = x
    def to(self, device: Device, non_blocking: torch.Absent = False) -> Movable: return Movable(self.x.to(device))

class Boxes:
    def __init__(self, x): self.x = x
    def __len__(self): return len(self.x)
    def __getitem__(self, rows): return Boxes(self.x[rows])
    @staticmethod
    def cat(parts: Sequence[Boxes]): return Boxes(torch.cat([part.x for part in parts]) + 1)

@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: Tensor
"""


@pytest.fixture
def classes():
    first_line = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    exec(first_line + SOURCE, names := {"__name__": __name__})
    return names


@pytest.mark.parametrize("name", ["Movable", "Record"])
def test_it_moves(classes, name):
    assert bm.move(classes[name](t(2)), "meta").x.is_meta


def test_its_own_cat_joins_it(classes):
    assert bm.concat([classes["Boxes"](t(2)), classes["Boxes"](t(2))]).x.tolist() == [1, 2, 1, 2]
