"""The benchmark's models and inputs. Photographs are scikit-image's samples, and text is Python's own help."""

import functools
from pydoc_data.topics import topics

import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

TUNED = ("tiny", "resnet50", "minilm", "bert", "vit", "distilgpt2")
UNSEEN = ("resnet18", "dinov2", "distilbert", "mpnet", "flan_t5")
CONVOLUTIONAL = ("tiny", "resnet50", "resnet18")
# Calibration and held-out inputs come from different photographs.
PHOTOGRAPHS = (
    ("astronaut", "coffee", "rocket", "immunohistochemistry", "brick"),
    ("chelsea", "camera", "coins", "retina"),
)
HUB = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "flan_t5": ("google/flan-t5-small", "T5EncoderModel"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
}


class Tensors(nn.Module):
    """Takes and returns plain tensors, which every exporter can handle."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        result = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        return result if isinstance(result, torch.Tensor) else result[0]


def llama(layers, width):
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    return transformers.LlamaModel(config)


def build(name):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if name == "tiny":
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU())
        model.extend([nn.Flatten(), nn.Linear(32 * 13 * 13, 10)])
    elif name == "llama":
        model = llama(10, 2048)
    elif name.startswith("layers"):
        model = llama(int(name.removeprefix("layers")), 64)
    elif name in HUB:
        model = getattr(transformers, HUB[name][1]).from_pretrained(HUB[name][0])
        model.config.use_cache = False
    else:
        model = timm.create_model(f"{name}.a1_in1k", pretrained=True)
    return Tensors(model).eval()


def _crop(name, index, held_out):
    names = PHOTOGRAPHS[held_out]
    pixels = torch.tensor(getattr(skimage.data, names[index % len(names)])()) / 255
    pixels = pixels.expand(3, -1, -1) if pixels.ndim == 2 else pixels.permute(2, 0, 1)
    side = int(min(pixels.shape[1:]) * (0.6 + 0.4 * torch.rand(())))
    top, left = (int(torch.randint(size - side + 1, ())) for size in pixels.shape[1:])
    crop = pixels[None, :, top : top + side, left : left + side]
    crop = F.interpolate(crop, 32 if name == "tiny" else 224, mode="bilinear", antialias=True)
    return ((crop - 0.5) / 0.5 if name == "vit" else (crop - 0.45) / 0.225,)


@functools.cache
def _tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(HUB.get(name, HUB["bert"])[0])


def _passage(name, index, held_out):
    texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500][held_out::2]
    length = 128 if name in HUB else 32
    ids = _tokenizer(name)(texts[index][:1500], truncation=True, max_length=length, return_tensors="pt").input_ids
    return ids, torch.ones_like(ids)


def inputs(name, count, held_out=False):
    """Calls at batch 1."""
    torch.manual_seed(held_out)
    make = _crop if name in (*CONVOLUTIONAL, "vit", "dinov2") else _passage
    return [make(name, index, held_out) for index in range(count)]


def batch_of(calls):
    return tuple(torch.cat(parts) for parts in zip(*calls, strict=True))
