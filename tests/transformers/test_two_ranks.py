"""The scenarios of tests/scripts/under_hf_trainer.py, all in one pair of processes."""

import json

import pytest

from tests.helpers import by_rank, torchrun
from tests.scripts import under_hf_trainer
from tests.transformers import kit


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    alone = kit.fit(folder / "alone", under_hf_trainer.shuffled)
    (folder / "alone/seen.json").write_text(json.dumps(alone.model.seen))
    torchrun(2, under_hf_trainer.__file__, folder)
    return by_rank(folder)


@pytest.mark.parametrize("scenario", under_hf_trainer.SCENARIOS)
def test_on_two_ranks(ranks, scenario):
    assert [rank[scenario] for rank in ranks] == [None, None], "\n".join(str(rank[scenario]) for rank in ranks)
