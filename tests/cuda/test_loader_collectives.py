from pathlib import Path

import pytest

from tests.drycuda import processes


@pytest.mark.parametrize("sign", ["none", "bound", "model"])
def test_each_rank_talks_on_its_own_device_though_set_device_was_never_called(sign):
    outputs = processes.run(Path(__file__).parent / "scripts/ranks_talk.py", sign, processes=2)
    assert all("done" in output for output in outputs)
