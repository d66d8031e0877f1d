"""examples/language.py, with a tiny model from a folder."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from examples import language
from tests.helpers import ROOT, torchrun

END = "<|endoftext|>"
TEXTS = ["NA", "007", '"quoted", café', f"{END} is only text", *(f"{'so ' * n}long" for n in range(40))]


def tiny_tokenizer():
    (learnt := ByteLevelBPETokenizer()).train_from_iterator(TEXTS, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token=END)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def save_tiny_model_and_text(tokenizer, tmp_path):
    """It returns the arguments that name them."""
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("\n".join(TEXTS), "utf-8")
    return ["--text", tmp_path / "text.txt", "--model", tmp_path / "model"]


def test_two_ranks_learn_a_file_and_a_stopped_run_ends_on_the_same_bits(tokenizer, tmp_path):
    command = ["examples/language.py", *save_tiny_model_and_text(tokenizer, tmp_path)]
    command += ["--max-tokens=64", "--longest=64", "--learning_rate=0.02", "--save_steps=3", "--save_total_limit=9"]

    whole = torchrun(2, *command, "--output_dir", tmp_path / "whole")
    before, after = map(float, re.search(r"perplexity: (\S+) before, (\S+) after", whole).groups())
    tokens, padded = (int(re.search(rf"{word} ([\d,]+)", whole)[1].replace(",", "")) for word in ("epoch has", "took"))
    assert after < before / 2 and tokens <= padded < 1.1 * tokens and "BatchMoveWarning" not in whole

    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "rest/checkpoint-3")
    assert f"took {padded:,}" in torchrun(2, *command, "--output_dir", tmp_path / "rest")
    weights = [load_file(tmp_path / run / "model.safetensors") for run in ("whole", "rest")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_each_token_of_a_long_text_is_predicted_once(tokenizer):
    for text in TEXTS:
        pieces = list(language.tokenized([text], tokenizer, 5)["input_ids"])
        ids = pieces[0][:1] + [token for piece in pieces for token in piece[1:]]
        assert tokenizer.decode(ids) == text + END and ids.count(tokenizer.eos_token_id) == 1
        assert all(2 <= len(piece) <= 5 for piece in pieces)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r \r", "utf-8")])
def test_text_files_as_people_save_them(newline, encoding, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(newline.join(TEXTS).encode(encoding))
    assert language.read_texts(path) == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"one\n", "1 line"), (b"caf\xe9\n", "not UTF-8"), (b"a\0\n\0" * 20, "not UTF-8")],
)
def test_a_bad_file_names_the_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"text\.txt.*{cause}"):
        language.read_texts(tmp_path / "text.txt")


def test_the_page_shows_the_examples_own_lines():
    added = re.findall(r"^\+(.+)", (ROOT / "docs/recipes/language.md").read_text(), re.MULTILINE)
    source = (ROOT / "examples/language.py").read_text()
    assert added and [line for line in added[:-1] if line not in source] == []


def test_it_goes_on_from_the_last_whole_checkpoint_of_the_same_run(tmp_path):
    assert language.last_checkpoint(tmp_path, "this text") is None
    for step in (3, 12, 20):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / ("config.json" if step == 20 else "trainer_state.json")).touch()
    assert language.last_checkpoint(tmp_path, "this text") == str(tmp_path / "checkpoint-12")
    with pytest.raises(SystemExit, match="another --output_dir"):
        language.last_checkpoint(tmp_path, "another text")
