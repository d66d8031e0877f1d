"""The examples as they run on several cards, where they ask for NCCL and get "cuda:gloo", which is as strict."""

import re

import timm
from PIL import Image

from tests.drycuda import processes
from tests.test_language_recipe import save_tiny_model_and_text, tokenizer  # noqa: F401 - a fixture

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}  # on CUDA, transformers would download kernels
SCRIPT = """
import tests.drycuda.compute  # also in each spawned process
import torch.distributed as dist
from examples import {name}

def start(*args, real=dist.init_process_group, **kwargs):
    real(*args, **kwargs)
    print(f"backend {{dist.get_backend_config()}}", flush=True)  # in one piece, since both ranks print at once

dist.init_process_group = start
if __name__ == "__main__":
    {name}.main()
"""


def run(name, folder, *arguments, ranks=1):
    """With one rank, the example spawns two itself."""
    (script := folder / "script.py").write_text(SCRIPT.format(name=name))
    output = "".join(processes.run(script, *arguments, processes=ranks, compute=False, **OFFLINE))
    assert output.count("backend cuda:gloo") == 2
    return output


def test_the_demo_reaches_its_summary(tmp_path):
    (path := tmp_path / "data.csv").write_text("text,label\n" + "".join(f"word {n},l{n % 2}\n" for n in range(20)))
    output = run("text_classifier", tmp_path, "--csv", path, "--epochs", 1)
    assert sum(map(int, re.findall(r"rank \d saw (\d+)", output))) == 18


def test_the_plain_loop(tmp_path):
    output = run("plain_loop", tmp_path, ranks=2)
    assert sum(map(int, re.findall(r"saw (\d+) examples in epoch 1", output))) == 1001


def test_the_translation_recipe(tmp_path):
    (path := tmp_path / "text.txt").write_text("".join(f"{'so ' * (n % 3)}word {n}\n" for n in range(21)))
    trained = run("translation", tmp_path, "--pairs", path, path, "--folder", tmp_path, "--epochs=1", "--max-tokens=30")
    run("translation", tmp_path, "--translate", path, "--folder", tmp_path)
    assert "BLEU" in trained and (tmp_path / "translations.txt").read_text().count("\n") == 21


def test_the_language_recipe(tmp_path, tokenizer):  # noqa: F811
    files = save_tiny_model_and_text(tokenizer, tmp_path)
    output = run("language", tmp_path, *files, "--max_steps=3", "--output_dir", tmp_path / "out", ranks=2)
    assert "held-out perplexity" in output


def test_the_images_recipe(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    for number in range(14):
        (folder := tmp_path / "pictures" / f"class {number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64), number).save(folder / f"{number}.jpg")
    options = ["--size=64", "--epochs=1", "--batch-size=4", "--workers=1", "--devices=2", f"--folder={tmp_path}"]
    assert "held-out" in run(
        "images", tmp_path, tmp_path / "pictures", "--model", tmp_path / "model", *options, ranks=2
    )
