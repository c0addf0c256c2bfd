"""Pretrained networks, exported in the usual ways, each with two feeds of real data."""

import inspect
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from skimage import data, transform

TOKENS = 32
PROSE = (
    "A lighthouse keeper on the northern coast wrote down the weather every morning for forty "
    "years, and his notebooks are now the best record that anyone has of the storms there.",
    "The soup arrived cold, the waiter forgot our drinks twice, and the bill had a dish on it "
    "that nobody at the table had ordered, so we will certainly not be going back again.",
)


class _OneOutput(torch.nn.Module):
    def __init__(self, model, names, output, settings):
        super().__init__()
        self.model, self._names, self._output, self._settings = model, names, output, settings

    def forward(self, *inputs):
        named = dict(zip(self._names, inputs, strict=True))
        return self.model(**named, **self._settings)[self._output]


def _export(path, model, feeds, output, settings=None, **options):
    wrapper = _OneOutput(model, list(feeds[0]), output, settings or {}).eval()
    example = tuple(torch.from_numpy(array) for array in feeds[0].values())
    torch.onnx.export(wrapper, example, path, input_names=list(feeds[0]), verbose=False, **options)
    return feeds


def _sentences(repository):
    """The second has padding, which the first does not show the compiler."""
    tokenizer, feeds = transformers.AutoTokenizer.from_pretrained(repository), []
    for text, padding in zip(PROSE, (0, 6), strict=True):
        ids = np.array([tokenizer(text).input_ids[:TOKENS]])
        feeds.append(
            {
                "input_ids": ids,
                "attention_mask": np.int64([[1] * (TOKENS - padding) + [0] * padding]),
            }
        )
    return feeds


def _photographs(side):
    pictures = (transform.resize(picture, (side, side)) for picture in (data.cat(), data.rocket()))
    return [{"pixel_values": np.float32([np.moveaxis(p - 0.45, 2, 0) / 0.225])} for p in pictures]


def _from_a_package(path, package, name):
    shutil.copyfile(Path(find_spec(package).origin).parent / name, path)


def t5_encoder(path, repository="google-t5/t5-small"):
    model = transformers.T5EncoderModel.from_pretrained(repository)
    return _export(
        path, model, _sentences(repository), "last_hidden_state", dynamo=False, opset_version=17
    )


def flan_t5_encoder(path):
    return t5_encoder(path, "google/flan-t5-small")


def smollm2(path, repository="HuggingFaceTB/SmolLM2-135M-Instruct"):
    causal = transformers.AutoModelForCausalLM
    model = causal.from_pretrained(repository, num_hidden_layers=4, dtype=torch.float32)
    return _export(path, model, _sentences(repository), "logits", {"use_cache": False})


def distilbert(path, repository="distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
    model = transformers.AutoModel.from_pretrained(repository)
    return _export(path, model, _sentences(repository), "last_hidden_state")


def gpt2(path, repository="distilbert/distilgpt2"):
    model = transformers.AutoModel.from_pretrained(repository, n_layer=2)
    feeds = [{"input_ids": ids} for ids in _long_texts(repository, 256)]
    return _export(path, model, feeds, "last_hidden_state", {"use_cache": False})


def _long_texts(repository, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return [np.array([tokenizer(text * tokens).input_ids[:tokens]]) for text in PROSE]


class _Step(torch.nn.Module):
    """One token against a cache that comes as two stacks of layers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, keys, values):
        cache = transformers.DynamicCache(zip(keys, values, strict=True))
        return self.model(input_ids, past_key_values=cache)


def decoder_step(path, repository="HuggingFaceTB/SmolLM2-135M-Instruct"):
    settings = {"num_hidden_layers": 2, "dtype": torch.float32, "attn_implementation": "eager"}
    model, feeds = transformers.AutoModel.from_pretrained(repository, **settings), []
    for ids in _long_texts(repository, 1024):
        layers = model(torch.from_numpy(ids[:, :-1])).past_key_values.layers
        keys = np.stack([layer.keys.detach().numpy() for layer in layers])
        values = np.stack([layer.values.detach().numpy() for layer in layers])
        feeds.append({"input_ids": ids[:, -1:], "keys": keys, "values": values})
    return _export(path, _Step(model), feeds, "last_hidden_state")


def dinov2(path):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return _export(path, model, _photographs(112), "last_hidden_state")


def magika(path):
    _from_a_package(path, "magika", "models/standard_v3_3/model.onnx")
    files = (" ".join(PROSE) * 8, inspect.getsource(inspect)[8192:])
    return [{"bytes": np.int32([list(text.encode()[:2048])])} for text in files]


def silero(path):
    _from_a_package(path, "silero_vad", "data/silero_vad.onnx")
    rng, seconds = np.random.default_rng(0), np.arange(576) / 16000
    state = np.float32(rng.normal(0, 0.1, (2, 1, 128)))
    buzzes = (0.2 * (pitch * seconds % 1 - 0.5) for pitch in (130, 190))
    return [{"input": np.float32([buzz]), "state": state, "sr": np.array(16000)} for buzz in buzzes]


def distilbert_of_any_length(path):
    """Returns a function from a number of tokens to a feed."""
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    free = {1: torch.export.Dim("tokens", max=512)}
    _export(path, model, _sentences(repository), "logits", dynamic_shapes=((free, free),))

    def feed(tokens):
        ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    return feed


class _MeanOfTokens(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).to(states.dtype)
        mean = (states * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-9)
        return {"embedding": torch.nn.functional.normalize(mean, dim=-1)}


def embedder(path, repository="intfloat/e5-small-v2"):
    """Two layers and their pooling. Returns a function from a number of tokens to a feed."""
    model = _MeanOfTokens(transformers.AutoModel.from_pretrained(repository, num_hidden_layers=2))
    (text, _) = _long_texts(repository, 256)

    def feed(tokens):
        ids = text[:, tokens : 2 * tokens]
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    axes = {name: {1: "length"} for name in feed(8)}
    _export(path, model, [feed(8)], "embedding", dynamo=False, opset_version=17, dynamic_axes=axes)
    return feed
