import numpy as np
import pytest
import torch

import batchmove as bm
from batchmove._core.errors import Refusal, warn
from tests.helpers import t

CLEARS_THE_SCREEN = "id\x1b[2J\r\x9b"


@pytest.mark.parametrize("kind", [bm.BatchMoveError, Refusal])
def test_no_error_passes_an_escape_code_on(kind):
    assert str(kind(f"é {CLEARS_THE_SCREEN}\nThe cure.")) == "é id\\x1b[2J\\r\\x9b\nThe cure."


def test_no_warning_passes_an_escape_code_on():
    with pytest.warns(bm.BatchMoveWarning, match=r"^id\\x1b\[2J"):
        warn(CLEARS_THE_SCREEN)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bm.move(t(1), 10**30),
        lambda: bm.split(t(4), torch.ones(2, 2).long()),
        lambda: bm.split(t(4), torch.ones((), device="meta").long()),
        lambda: bm.split(t(4), -(10**5000)),
        lambda: bm.concat(np.array(1.5)),
        lambda: bm.concat([t(1, 2), t(1, 3)], pad=1j),
        lambda: bm.Mover(keep=[(("a", ["b"]),)]),
        lambda: bm.Mover(keep=torch.tensor(1)),
        lambda: bm.Mover(keep=dict.fromkeys(range(10**5))),
        lambda: bm.Ragged(index=("a", ["b"])),
        lambda: bm.register("x" * 10**5, print),
        lambda: bm.audit(torch.tensor(1)),
        lambda: bm.infer_dims(torch.stack, {"x": t(2), "y": t(2)}),
        lambda: bm.IterableLoader(torch.tensor(1)),
        lambda: bm.IterableLoader([], shard=np.ones(2)),
        lambda: bm.DatasetLoader(range(4), 2, t(4)),
        lambda: bm.DatasetLoader(range(4), 2, collate_fn="pad"),
        lambda: bm.PackedCollate(pin=t(2)),
        lambda: bm.collect(np.array(1.5), bm.DatasetLoader(range(4), 2)),
        lambda: bm.load_batch("a\0b"),
    ],
)
def test_an_odd_argument_gets_a_short_error_of_ours(call):
    with pytest.raises(bm.BatchMoveError) as caught:
        call()
    assert len(str(caught.value)) < 300
