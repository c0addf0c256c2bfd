"""Networks of many families, shortened and with random weights, for the estimate alone."""

from functools import partial

import numpy as np
import torch

from benchmarks import vision  # first, as it makes torchvision importable

# isort: split
import timm
import transformers

TORCHVISION = """
    convnext_tiny densenet121 efficientnet_b0 googlenet mnasnet05 mobilenet_v2 mobilenet_v3_large
    regnet_y_400mf resnet18 resnet50 shufflenet_v2 squeezenet1_1 swin_tiny vit
"""
TIMM = {
    "beit_base_patch16_224": {"depth": 2},
    "convnextv2_atto": {},
    "deit_tiny_patch16_224": {"depth": 4},
    "efficientformer_l1": {},
    "levit_128s": {},
    "mixer_s16_224": {},
    "mobilevit_xxs": {},
    "poolformer_s12": {},
    "pvt_v2_b0": {},
    "swinv2_tiny_window8_256": {"depths": (2, 2), "num_heads": (3, 6)},
}
TEXT = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
DECODER = TEXT | {"intermediate_size": 1536, "num_key_value_heads": 2, "vocab_size": 32000}
TRANSFORMERS = {
    "bert": TEXT,
    "bloom": {"n_layer": 2, "hidden_size": 512, "n_head": 8, "vocab_size": 32000},
    "deberta-v2": TEXT | {"intermediate_size": 2048, "vocab_size": 32000},
    "gemma2": DECODER | {"head_dim": 64},
    "gpt_neox": TEXT | {"intermediate_size": 2048},
    "llama": DECODER,
    "modernbert": TEXT,
    "qwen3": DECODER | {"head_dim": 64},
}


class _Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, first, attention_mask=None):
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(first, **masks).last_hidden_state


def from_timm(name, path):
    model = timm.create_model(name, **TIMM[name])
    shape = 1, *model.default_cfg["input_size"]
    return vision.export(model, path, np.random.default_rng(0).standard_normal(shape, np.float32))


def _traced(model, path, feed):
    arguments = _Hidden(model).eval(), tuple(map(torch.from_numpy, feed.values())), path
    torch.onnx.export(*arguments, input_names=list(feed), verbose=False)
    return feed


def from_transformers(name, path):
    config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name])
    config.use_cache = False
    ids = np.random.default_rng(0).integers(5, 1000, (1, 128))
    feed = {"input_ids": ids, "attention_mask": np.int64([[1] * 120 + [0] * 8])}
    return _traced(transformers.AutoModel.from_config(config), path, feed)


def whisper_encoder(path):
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1)
    sound = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
    return _traced(transformers.WhisperModel(config).encoder, path, {"sound": sound})


def super_resolution(path):
    """Its pixel shuffle is spelt out, as exports from other frameworks have it."""

    class Shuffling(torch.nn.Sequential):
        def forward(self, x):
            y = super().forward(x).reshape(1, 3, 3, 3, 128, 128)
            return y.permute(0, 1, 4, 2, 5, 3).reshape(1, 3, 384, 384)

    convolution = partial(torch.nn.Conv2d, kernel_size=3, padding=1)
    model = Shuffling(convolution(3, 64), torch.nn.ReLU(), convolution(64, 27))
    return vision.export(model, path, vision.PICTURE[..., :128, :128].copy())


def vocoder(path):
    """Dilated convolutions over a signal that lies along the height."""
    layers = (
        torch.nn.Conv2d(32, 32, (3, 1), padding=(d, 0), dilation=(d, 1)) for d in (1, 3, 9, 27)
    )
    model = torch.nn.Sequential(
        *(part for layer in layers for part in (layer, torch.nn.LeakyReLU()))
    )
    signal = np.random.default_rng(0).standard_normal((1, 32, 16384, 1), np.float32)
    return vision.export(model, path, signal)


EXPORTERS = {
    **{name: partial(vision.classifier, name) for name in TORCHVISION.split()},
    **{name: partial(from_timm, name) for name in TIMM},
    **{name: partial(from_transformers, name) for name in TRANSFORMERS},
    **{export.__name__: export for export in (whisper_encoder, super_resolution, vocoder)},
}
"""Each writes a model to a path, and returns a feed."""
