"""Lower one of five pretrained models, unedited, and compare its outputs on the simulator with eager's.

    python examples/pretrained.py minilm qnn SM8650 auto

It needs transformers; the CNNs need timm and scikit-learn, and whisper needs SciPy and the espeak-ng program.
"""

import functools
import importlib
import io
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

SENTENCES = [
    "After a long day of walking through the old town, we sat down in a small restaurant by the river.",
    "The committee will publish its report on the state of the railways next spring.",
    "Water boils at a lower temperature in the mountains, because the air is thinner there.",
    "She opened the window and listened to the rain.",
    "The second half began poorly for the visitors, who lost their captain after five minutes.",
    "To install the program, unpack the archive and follow the steps in the first chapter.",
    "Prices rose more slowly last year than most economists had expected.",
    "My grandfather kept bees, and sold the honey at the market on Saturdays.",
]
TOKEN_COUNT = 32


@dataclass
class Task:
    model: torch.nn.Module
    batches: list[dict[str, torch.Tensor]]
    """The first batch is held out for testing, and the others are the calibration data."""
    metric_name: str
    compute_metric: Callable[[Any, Any], float]
    """Takes the expected and the actual output, and returns 1 for full agreement."""


def load_distilgpt2() -> Task:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES), return_tensors="pt").input_ids
    return Task(
        AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval(),
        [{"input_ids": part} for part in ids.split(TOKEN_COUNT, 1) if part.shape[1] == TOKEN_COUNT],
        "same next token",
        lambda expected, actual: float((expected.logits.argmax(-1) == actual.logits.argmax(-1)).float().mean()),
    )


def load_minilm() -> Task:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = [
        dict(tokenizer(text, padding="max_length", max_length=TOKEN_COUNT, return_tensors="pt")) for text in SENTENCES
    ]
    mask = batches[0]["attention_mask"][..., None]
    return Task(
        AutoModel.from_pretrained(name).eval(),
        batches,
        "cosine of the embedding",
        lambda *outputs: float(F.cosine_similarity(*((y.last_hidden_state * mask).sum(1) for y in outputs))),
    )


def load_whisper() -> Task:
    from scipy.io import wavfile
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor, WhisperModel

    name = "openai/whisper-tiny"
    feature_extractor = AutoFeatureExtractor.from_pretrained(name)

    def synthesize_speech(text: str) -> dict[str, torch.Tensor]:
        wave = subprocess.run(["espeak-ng", "--stdout", text], check=True, capture_output=True).stdout
        rate, samples = wavfile.read(io.BytesIO(wave))
        audio = resample_poly(samples / 32768, 16000, rate)
        return {"input_features": feature_extractor(audio, sampling_rate=16000, return_tensors="pt").input_features}

    return Task(
        WhisperModel.from_pretrained(name).encoder.eval(),
        [synthesize_speech(" ".join(SENTENCES[i : i + 2])) for i in range(0, len(SENTENCES), 2)],
        "mean cosine of the frames",
        lambda expected, actual: float(
            F.cosine_similarity(expected.last_hidden_state, actual.last_hidden_state, -1).mean()
        ),
    )


def load_image_classifier(name: str) -> Task:
    import timm
    from sklearn.datasets import load_sample_images

    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    photos = (
        torch.stack([torch.tensor(image) for image in load_sample_images().images]).movedim(-1, 1) / 255 - mean
    ) / std
    crops = [F.interpolate(photos[..., left : left + 427], 224, mode="area") for left in (100, 0, 50, 150, 200)]
    return Task(
        model,
        [{"x": crop} for crop in crops],
        "overlap of the class probabilities",
        lambda expected, actual: float(torch.minimum(expected.softmax(-1), actual.softmax(-1)).sum(-1).mean()),
    )


TASKS = {
    "distilgpt2": load_distilgpt2,
    "minilm": load_minilm,
    "whisper": load_whisper,
    "resnet18": functools.partial(load_image_classifier, "resnet18.a1_in1k"),
    "mobilenetv3": functools.partial(load_image_classifier, "mobilenetv3_small_100.lamb_in1k"),
}

if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[1] not in TASKS:
        sys.exit(f"Usage: pretrained.py {{{','.join(TASKS)}}} VENDOR TARGET PRECISION")
    task, (vendor, target, precision) = TASKS[sys.argv[1]](), sys.argv[2:]
    test_batch, *calibration = task.batches
    lower = importlib.import_module(f"lowerkit.{vendor}").lower
    lowered = lower(task.model, test_batch, target=target, precision=precision, calibration=calibration)
    print(lowered.report)
    with torch.no_grad():
        print(f"{task.metric_name}: {task.compute_metric(task.model(**test_batch), lowered.run(**test_batch)):.4f}")
