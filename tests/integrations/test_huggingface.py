import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BatchFeature, GPT2Config, GPT2Model, PreTrainedTokenizerFast
from transformers.modeling_outputs import SequenceClassifierOutput

import batchmove as bm
from tests.helpers import assert_same, t


def encode(**options):
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")(["a", "a b", "b b a"], **options)


def test_a_moved_encoding_still_knows_its_words():
    batch = encode(padding=True, return_tensors="pt")
    moved = bm.move(batch, "meta", keep=["attention_mask"])
    assert moved.input_ids.is_meta and moved.attention_mask.is_cpu and batch.input_ids.is_cpu
    assert moved.word_ids(1) == [0, 1, None]


@pytest.mark.parametrize("options", [{}, {"padding": True, "return_tensors": "pt"}])
def test_an_encoding_is_cut_with_its_encodings(options):
    batch = encode(**options)
    shards = bm.split(batch, 2)
    assert shards[1].word_ids(0) == [0, 1, 2] and len(shards[1].encodings) == len(shards[1].input_ids) == 1
    for joined in (bm.concat(shards), bm.gather(shards, "cpu")):
        assert_same(joined, batch)
        assert joined.encodings == batch.encodings and joined.n_sequences == 1


def test_features_are_cut_by_image():
    batch = BatchFeature({"pixel_values": t(2, 3), "crops": [t(3, 4), t(5, 4)]})
    assert_same(bm.split(batch, 2)[1]["crops"], [t(5, 4)])


def test_model_outputs_are_gathered():
    outputs = [SequenceClassifierOutput(torch.tensor(1.0 * n), t(n, 2), (t(n, 3), t(n, 3))) for n in (2, 2)]
    merged = bm.gather(outputs, "cpu")
    assert merged.loss is merged["loss"] and merged.loss.tolist() == [2, 2] and merged.attentions is None
    assert [state.shape for state in merged.hidden_states] == [(4, 3), (4, 3)]


def test_a_cache_is_cut_by_row_and_gathered_into_one_that_works():
    model = GPT2Model(GPT2Config(n_layer=2, n_head=1, n_embd=4, vocab_size=9)).eval()
    tokens = torch.arange(6).reshape(2, 3)
    whole = model(tokens, use_cache=True)
    merged = bm.gather([model(shard, use_cache=True) for shard in bm.split(tokens, 2)], "cpu")
    shard = bm.split(whole.past_key_values, 2)[1]
    wanted = model(tokens, past_key_values=whole.past_key_values)[0]
    torch.testing.assert_close(model(tokens, past_key_values=merged.past_key_values)[0], wanted)
    torch.testing.assert_close(model(tokens[1:], past_key_values=shard)[0], wanted[1:])
