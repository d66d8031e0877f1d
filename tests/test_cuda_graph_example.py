import re

from tests.helpers import run


def test_it_learns_from_the_batches_that_are_loaded():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("examples/cuda_graph.py"))]
    assert len(losses) == 3 and losses[-1] < losses[0] / 20
