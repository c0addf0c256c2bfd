import random

import pytest

from tests.support import conformance


@pytest.mark.slow
def test_a_seeded_sample_of_onnxs_node_tests_passes_wherever_stock_does(tmp_path):
    formats = []
    for case in random.Random(0).sample(conformance.cases(), 50):
        (folder := tmp_path / case.name).mkdir()
        formats += conformance.check(case, folder)
    assert min(formats.count(".onnx"), formats.count(".ort")) >= 15
