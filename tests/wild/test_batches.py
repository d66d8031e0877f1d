"""Every operation is right on every real batch, except as listed."""

import pytest

from tests.wild.case import CASES
from tests.wild.isolation import isolated, prepare

FLAT_ROWS = {"size": "refused", "split": "refused", "concat": "refused"}  # and infer_dims must then be right
NEEDS_A_HANDLER = {"split": "refused", "advice": "refused", "concat": "refused"}
EXPECTED = {
    "dgl_batch": {"pin": "WRONG"},  # its edges are stored in C, where only DGL can pin them
    "forecasting_two_targets": {"concat": "refused"},  # two targets in shards of two samples
    "hf_flattening": FLAT_ROWS,
    "hf_flattening_cu_seq_lens": FLAT_ROWS,
    "hf_images_not_one_each": FLAT_ROWS | NEEDS_A_HANDLER,
    "hf_qwen_vl_grid": FLAT_ROWS,
    "kornia_poses": dict.fromkeys(["meta", "sim", "pin", "cast", "prefetch"], "warned") | NEEDS_A_HANDLER,
    "lhotse_asr": {"split": "refused", "concat": "refused"},
    "lhotse_several_supervisions": FLAT_ROWS,
    "pyg_link_sampling": {"split": "refused", "advice": "refused"},
    "pyg_node_sampling": {"split": "refused", "advice": "refused"},
    "schnetpack_atoms": FLAT_ROWS | NEEDS_A_HANDLER,
    "speechbrain_padded": NEEDS_A_HANDLER,
    "torch_dtensor": {"pin": "WRONG"},  # torch has no operator that pins one
    "ultralytics_as_many_boxes_as_images": {"split": "refused", "concat": "refused"},
    "ultralytics_flat": FLAT_ROWS,
}


@pytest.fixture(scope="module", autouse=True)
def _prepared():
    prepare()


@pytest.mark.parametrize("name", CASES)
def test_a_real_batch(name):
    row = isolated(name, 4, None)
    assert "skipped" not in row
    ours = {operation: result for operation, result in row["results"].items() if not operation.startswith("L.")}
    found = {operation: verdict for operation, (verdict, _) in ours.items() if verdict not in ("ok", "n/a", "")}
    assert found == EXPECTED.get(name, {}), ours
