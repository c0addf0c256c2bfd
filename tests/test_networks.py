"""Pretrained networks that the README reports on, judged on a feed that the compile did not see."""

import inspect
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support.compiling import compiled
from tests.support.outside import unavailable

pytestmark = pytest.mark.plugin


@pytest.mark.slow
def test_magika_is_whole_and_right(tmp_path):
    if not (package := find_spec("magika")):
        unavailable("magika is not installed")
    model = Path(package.origin).parent / "models/standard_v3_3/model.onnx"
    texts = inspect.getdoc(np.einsum), inspect.getsource(inspect)[8192:]
    seen, unseen = ({"bytes": np.int32([list(text.encode()[:2048])])} for text in texts)
    plan = compiled(model, unseen, artifact=tmp_path / "out.onnx", inputs=seen, least_snr=35)
    assert ([part.device for part in plan.partitions], plan.verification.status) == (
        ["npu"],
        "verified",
    )
