"""The warnings about work that every move repeats. Any that a test does not expect is an error."""

import re

import pytest
import torch

import batchmove as bm
from tests.helpers import Plain, t

VOCABULARY = {str(n): n for n in range(12_000)}
TABLE = torch.zeros(1 << 18)


class OwnTo:
    def __init__(self):
        self.x, self.words = t(2), dict(VOCABULARY)

    def to(self, device):
        self.x = self.x.to(device)
        return self


@pytest.mark.parametrize(
    ("part", "message", "rule"),
    [
        ({"x": t(2), "words": {"en": VOCABULARY}}, "walks 'a.words', a dict of 12,001 items", "a.words"),
        (Plain(x=t(2), table=TABLE), "copies the same tensor again: 'a.table', of 1.0 MiB", "a.table"),
        (OwnTo(), "shield it from OwnTo.to. Register Fields(...) for OwnTo", None),
    ],
)
def test_the_third_move_warns_once_and_the_rule_that_it_gives_works(part, message, rule):
    mover, batch = bm.Mover(), {"a": part}
    mover(batch, "meta"), mover(batch, "meta")
    with pytest.warns(bm.BatchMoveWarning, match=re.escape(message)) as caught:
        mover(batch, "meta")
    assert len(caught) == 1 and re.findall(r'keep=\["(.*?)"\]', str(caught[0].message)) == ([rule] if rule else [])
    for quiet in (mover, bm.Mover(keep=[rule or "a"])):
        for _ in range(4):
            quiet(batch, "meta")


def test_a_new_tensor_in_each_batch_is_no_waste():
    mover = bm.Mover()
    assert all(mover(Plain(table=TABLE.clone()), "meta").table.is_meta for _ in range(4))
