"""Real batches: text and multimodal."""

import importlib
import sys
import tempfile

from tests.wild.case import LENGTHS, Case, each, rand, real, words


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(["[PAD]", "[UNK]", "card", "lost", "my", "new", "pin"])}, "[UNK]")
    )
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]")


@real
def hf_seq2seq():
    from transformers import DataCollatorForSeq2Seq

    tokenizer = _tokenizer()
    return Case(
        each(
            lambda i: {**tokenizer(words(i)), "labels": list(range(LENGTHS[i] + 1))}, DataCollatorForSeq2Seq(tokenizer)
        )
    )


def _flattening(**options):
    from transformers import DataCollatorWithFlattening

    return Case(
        each(lambda i: {"input_ids": [10 * i + k for k in range(LENGTHS[i])]}, DataCollatorWithFlattening(**options))
    )


@real
def hf_flattening():
    return _flattening()


@real
def hf_flattening_cu_seq_lens():
    return _flattening(return_flash_attn_kwargs=True, return_seq_idx=True)


def _vision_language(counts, processor):
    tokenizer = _tokenizer()

    def make(ix):
        images = [
            (rand(10 * i + k, 28, 28 * (1 + i % 2), 3) * 255).byte().numpy() for i in ix for k in range(counts[i])
        ]
        pixels = processor(images=images, return_tensors="pt")
        return type(pixels)({**tokenizer([words(i) for i in ix], padding=True, return_tensors="pt"), **pixels})

    return Case(make)


@real
def hf_qwen_vl_grid():
    from transformers import Qwen2VLImageProcessor

    return _vision_language([1] * 8, Qwen2VLImageProcessor(min_pixels=28 * 28))


@real
def hf_detr_labels():
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(size={"height": 8, "width": 8})

    def coco(i):
        return {
            "image_id": i,
            "annotations": [
                {"bbox": [1, 1, 2 + k, 3], "category_id": k, "area": 6, "iscrowd": 0} for k in range(LENGTHS[i])
            ],
        }

    return Case(
        lambda ix: processor(
            images=[(rand(i, 12, 12, 3) * 255).byte().numpy() for i in ix],
            annotations=list(map(coco, ix)),
            return_tensors="pt",
        )
    )


@real
def sentence_transformers_pairs():
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator
    from transformers import BertConfig, BertModel

    folder = tempfile.mkdtemp()
    _tokenizer().save_pretrained(folder)
    BertModel(
        BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    ).save_pretrained(folder)
    module = Transformer(folder)
    collator = SentenceTransformerDataCollator(getattr(module, "preprocess", None) or module.tokenize)
    return Case(each(lambda i: {"anchor": words(i), "positive": words(i) + " pin", "label": i / 8}, collator))


def _flair(corpus):

    importlib.import_module("transformers.modeling_utils")  # which replaces the lazy module in sys.modules
    vars(sys.modules["transformers"]).setdefault("LayoutLMv2FeatureExtractor", object)  # gone in 5; flair imports it
    from flair.data import Sentence

    def sentence(i):
        made = Sentence(words(i), use_tokenizer=False).add_label("topic", f"t{i}")
        for token in made:
            token.set_embedding("word", rand(i * 10 + token.idx, 6))
        return made

    def make(ix):
        batch = [sentence(i) for i in ix]
        if corpus:  # as its column corpora do, which link each sentence to the next
            Sentence.set_context_for_sentences(
                batch + [Sentence("lost card", use_tokenizer=False) for _ in range(corpus)]
            )
        return batch

    return Case(
        make,
        worker=not corpus,
        view=lambda b: [
            {
                "text": s.text,
                "label": s.labels[0].value,
                "own": all(t.sentence is s for t in s),
                "vectors": [t._embeddings["word"] for t in s],
            }
            for s in b
        ],
    )


@real
def flair_linked_corpus():
    return _flair(400)


@real
def hf_images_not_one_each():
    from transformers import CLIPImageProcessor

    return _vision_language([2, 1, 0, 2, 1, 1, 1, 1], CLIPImageProcessor(size=8, crop_size=8))


@real
def flair_sentences():
    return _flair(0)
