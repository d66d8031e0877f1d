import pytest

import batchmove as bm
from tests import zoo
from tests.accelerator.device import DEVICE, SIMULATED


# The simulator has no sparse tensors.
@pytest.mark.parametrize("case", [c for c in zoo.CASES if not (SIMULATED and "sparse" in c.name)], ids=lambda c: c.name)
def test_every_batch_arrives_packed(case):
    assert zoo.problems(bm.Mover(pack=True), case, DEVICE) == []
