"""Real batches: speech."""

import tempfile

import torch

from tests.wild.case import LENGTHS, Case, each, rand, real, words


@real
def speechbrain_padded():
    from speechbrain.dataio.batch import PaddedBatch

    return Case(
        each(
            lambda i: {
                "id": f"u{i}",
                "sig": rand(i, LENGTHS[i] * 10),
                "tokens": torch.arange(LENGTHS[i]),
                "words": words(i).split(),
            },
            PaddedBatch,
        )
    )


def _lhotse(counts, **options):
    import soundfile
    from lhotse import CutSet, Recording, SupervisionSegment
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset

    folder, cuts = tempfile.mkdtemp(), []
    for i, count in enumerate(counts):
        soundfile.write(f"{folder}/{i}.wav", rand(i, 1600).numpy() - 0.5, 16000)
        cut = Recording.from_file(f"{folder}/{i}.wav").to_cut()
        cut.supervisions = [
            SupervisionSegment(f"s{i}-{k}", str(i), 0.04 * k, 0.03, text=words(i)) for k in range(count)
        ]
        cuts.append(cut)
    dataset = K2SpeechRecognitionDataset(input_strategy=AudioSamples(), **options)
    return Case(lambda ix: dataset[CutSet.from_cuts([cuts[i] for i in ix])])


@real
def lhotse_asr():
    return _lhotse([1] * 8, return_cuts=True)


@real
def lhotse_several_supervisions():
    return _lhotse([2, 1, 2, 1, 2, 1, 2, 1])
