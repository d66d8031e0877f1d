import json
import zipfile

import torch

from batchmove._diagnostics.saved import save_batch
from tests.helpers import ROOT, run

REFUSALS = {
    "257 levels": "limit is 256 levels",
    "9,999 levels": "limit is 256 levels",
    "a step of 4,097": "limit is 4,096",
    "more ranks": "limit is 1,048,576",
    "more ranks for a stream": "limit is 1,048,576",
    "more ranks in a state": "limit is 1,048,576",
    "a depth of 10**9": "limit is 1,024",
    "a file that does not fit": "not enough memory",
    "a compressed file": "limit for a compressed file is 1,073,741,824",
    "no room for the copy": "set TMPDIR",
}


def test_each_limit_can_be_reached_and_is_named_past_that_under_a_cap_on_memory_and_time(tmp_path):
    for name, size in {"small": 1, "40 MiB": 10 << 20, "160 MiB": 40 << 20}.items():
        save_batch(torch.ones(size), tmp_path / f"{name}.pt", {})
    with zipfile.ZipFile(tmp_path / "compressed.pt", "w") as archive:
        archive.writestr("archive/data.pkl", "batchmove.batch")
        archive.writestr("archive/data/0", "")
        archive.getinfo("archive/data/0").file_size = 2**30
    run(ROOT / "tests/scripts/past_the_limits.py", tmp_path)
    said = json.loads((tmp_path / "said.json").read_text())
    assert REFUSALS.keys() < said.keys()
    assert {name: text for name, text in said.items() if REFUSALS.get(name, "works") not in text} == {}
