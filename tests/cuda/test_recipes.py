"""The recipes of docs/frameworks.md, read from the page and run on two ranks."""

import pytest
import torch

from tests.cuda.scripts import recipes
from tests.drycuda import processes

each_recipe = pytest.mark.parametrize(
    "recipe", ["accelerate", "The Hugging Face Trainer", "Fabric", "FSDP2 in a plain loop"]
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return processes.reports_of(recipes, tmp_path_factory.mktemp("ranks"), HF_HUB_OFFLINE="1")


@each_recipe
def test_the_batch_reaches_the_ranks_card_and_the_lengths_stay_on_the_host(ranks, recipe):
    for number, rank in enumerate(ranks):
        assert {(step["tokens"], step["lengths"]) for step in rank[recipe]["steps"]} == {(f"cuda:{number}", "cpu")}


@each_recipe
def test_the_ranks_share_the_data_and_train_one_model(ranks, recipe):
    epochs = 3 if "Trainer" in recipe else 1
    samples = [sum(step["samples"] for step in rank[recipe]["steps"] if step["training"]) for rank in ranks]
    assert sum(samples) == 16 * epochs and min(samples) >= 7 * epochs
    torch.manual_seed(0)
    assert ranks[0][recipe]["weight"] == ranks[1][recipe]["weight"] != torch.nn.Embedding(5, 2).weight.tolist()


def test_the_table_of_what_wrappers_do_to_a_dict_a_dataclass_and_a_plain_object(ranks):
    untouched = "cpu torch.float32"
    assert ranks[0]["wrappers"] == {
        "DDP": ["cuda torch.float32", untouched, untouched],
        "FSDP2": ["cuda torch.bfloat16", "cpu torch.bfloat16", untouched],
        "Fabric": ["cpu torch.bfloat16", "cpu torch.bfloat16", untouched],
    }
