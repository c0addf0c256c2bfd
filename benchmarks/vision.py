"""torchvision's classifiers with random weights, in float and quantised by ONNX Runtime."""

import sys
import types

# torchvision's compiled ops do not load beside a CPU build of torch, and no classifier uses them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torchvision  # noqa: E402
from onnxruntime import quantization  # noqa: E402

from tests.support import quantising  # noqa: E402

IN_TORCHVISION = {
    "mnasnet05": "mnasnet0_5",
    "resnext101": "resnext101_32x8d",
    "resnext50": "resnext50_32x4d",
    "shufflenet_v2": "shufflenet_v2_x0_5",
    "swin_tiny": "swin_t",
    "vit": "vit_b_16",
    "wideresnet50": "wide_resnet50_2",
}
"""Where Qualcomm's name for a model is another."""
PICTURE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


def export(model, path, example=PICTURE):
    arguments = model.eval(), (torch.from_numpy(example),), path
    torch.onnx.export(*arguments, input_names=["x"], dynamo=False, opset_version=20)
    return {"x": example}


def classifier(name, path):
    """Returns a feed."""
    torch.manual_seed(0)
    name = IN_TORCHVISION.get(name, name)
    settings = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    model = torchvision.models.get_model(name, **settings)
    # Untrained, some layers are all zeros, and values die out or blow up with depth.
    for weight in (weight for weight in model.parameters() if not weight.any()):
        torch.nn.init.normal_(weight, std=0.02)
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, *PICTURE.shape[1:]))
    return export(model, path)


def quantise(model, path, feed, precision):
    quantization.quant_pre_process(
        model, tidy := path.with_name("tidy.onnx"), skip_symbolic_shape=True
    )
    quantising.quantise(tidy, path, [feed], int(precision.partition("a")[2]))
