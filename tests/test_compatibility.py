"""The names that the manual shows. A later release may add to them."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import onnx
import pytest
import xxhash
from click.testing import CliRunner
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay.cli import inlay as cli
from onnx_inlay.report import text
from tests.support import stock
from tests.support.compiling import command
from tests.support.nets import dense_model

PLANNING = "dims shapes inputs cpu max_partitions keep_idle rewrite const attention speed quantize"
PLANNING += (
    " up_to keep_output min_snr metric min_metric context prompt_chunk timeout cache progress"
)
PLANNING += " image mean std bgr frame letterbox channels_last integer_io"
# The arguments that may be given by position, in their order, and those given by name.
SIGNATURES = {
    "InferenceSession": (
        "path_or_bytes sess_options providers provider_options",
        "cache prepack exact base_dir",
    ),
    "Qnn": ("soc options", ""),
    "install": ("", "cache prepack exact"),
    "uninstall": ("", ""),
    "partition": ("supported tensors groups", ""),
    "plan": ("model target", PLANNING),
    "compile": (
        "model output target",
        f"{PLANNING} range effort verify strict save_failures reference min_share "
        "require_verified share_weights embed save_graph jobs",
    ),
    "verify": (
        "artifact source",
        "inputs reference min_snr metric min_metric save_feeds captured timeout cache progress",
    ),
}
RESULTS = {
    "Partitioning": "partitions demoted",
    "MemoryReport": "mapped_bytes borrowed_bytes copied_bytes copies private_bytes "
    "cache cache_reason unknown_bytes",
    "Plan": "format model target dims partitions nodes fusions blockers repairs verification notes "
    "rewrites constants variants left_on_cpu in_float speed precision bounds kept_outputs "
    "release interface interface_advice npu_share",
}
ERRORS = {
    "InlayError": [Exception],
    "ModelError": [inlay.InlayError],
    "ArtifactError": [inlay.ModelError],
    "GraphError": [inlay.InlayError, ValueError],
    "InputError": [inlay.InlayError, ValueError],
    "OutputError": [inlay.InlayError],
    "TargetError": [inlay.InlayError],
    "CompileError": [inlay.InlayError],
    "VerificationError": [inlay.CompileError],
}
PLANNING_FLAGS = "soc dim shape inputs cpu max-partitions keep-idle timeout json verbose"
PLANNING_FLAGS += " no-rewrite const option attention config speed quantize up-to keep-output"
PLANNING_FLAGS += " min-snr metric min-metric context prompt-chunk"
PLANNING_FLAGS += " image mean std bgr frame letterbox channels-last integer-io"
FLAGS = {
    "compile": f"output {PLANNING_FLAGS} no-verify strict save-failures jobs reference "
    "min-share require-verified share-weights embed save-graph range effort",
    "verify": "source inputs reference min-snr metric min-metric timeout json verbose "
    "save-feeds captured html",
    "explain": f"{PLANNING_FLAGS} node html annotate all profile",
    "run": "inputs output",
    "bench": "inputs workers json",
    "convert": "output",
    "doctor": "soc",
}
PLAN_FORMAT_1 = Path(__file__).with_name("plan_format_1.json").read_text()


def assert_holds(new, old):
    """Every old key is there with its value, at any depth. Keys may have been added."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_the_public_names():
    assert set(inlay.__all__) == {*SIGNATURES, *RESULTS, *ERRORS, "__version__"}
    for name, parents in ERRORS.items():
        assert list(getattr(inlay, name).__bases__) == parents
    for name, fields in RESULTS.items():
        assert {each.name for each in dataclasses.fields(getattr(inlay, name))} >= {*fields.split()}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    parameters = inspect.signature(getattr(inlay, name)).parameters
    by_position, by_name = (names.split() for names in SIGNATURES[name])
    assert list(parameters)[: len(by_position)] == by_position
    assert parameters.keys() >= set(by_name)


@pytest.mark.parametrize("name", FLAGS)
def test_a_commands_flags(name):
    listed = re.findall(
        r"^  (?:-\w, )?--([\w-]+)", CliRunner().invoke(cli, [name, "--help"]).output, re.MULTILINE
    )
    assert set(listed) >= {*FLAGS[name].split(), "help"}


def test_a_plan_in_format_1_opens_whole_with_the_same_keys():
    plan = inlay.Plan.from_json(PLAN_FORMAT_1)
    assert_holds(plan.to_dict(), json.loads(PLAN_FORMAT_1))
    assert (plan.rewrites, plan.nodes[0].devices, 0 < plan.npu_share < 1) == ([], ["npu"], True)
    assert all([plan.fusions, plan.blockers, plan.repairs, plan.verification])
    assert "in 2 partitions" in text.overview(plan)


def test_a_stored_plan_takes_the_default_of_a_field_added_later():
    extra = [("later", int, dataclasses.field(default=7))]
    future = dataclasses.make_dataclass("Future", extra, bases=(inlay.Plan,), frozen=True)
    assert future.from_json(PLAN_FORMAT_1).later == 7


@pytest.mark.parametrize("key", ["nodes", "target", "notes"])
def test_a_plan_that_lacks_a_key_of_format_1_is_damaged(key):
    partial = {name: value for name, value in json.loads(PLAN_FORMAT_1).items() if name != key}
    with pytest.raises(inlay.ArtifactError, match="damaged"):
        inlay.Plan.from_json(json.dumps(partial))


def test_a_newer_plan_is_refused():
    with pytest.raises(inlay.ArtifactError, match="format 2"):
        inlay.Plan.from_json(json.dumps({**json.loads(PLAN_FORMAT_1), "format": 2}))


def test_an_artifact_in_format_1_opens(tmp_path):
    """Written here from docs/formats.md, and not by the code under test."""
    side = "model.0123456789abcdef.weights"
    model, feed = dense_model(tmp_path, save_as_external_data=True, location=side)
    data = (tmp_path / side).read_bytes()
    record = {
        "format": 1,
        "target": {"name": "qnn", "soc": "SM8750", "sdk_version": "2.51.0"},
        "files": {side: {"size": len(data), "xxh3": xxhash.xxh3_128_hexdigest(data)}},
        "contexts": 0,
    }
    proto = onnx.load(model, load_external_data=False)
    metadata = {"onnx_inlay.artifact": json.dumps(record), "onnx_inlay.plan": PLAN_FORMAT_1}
    onnx.helper.set_model_props(proto, metadata)
    model.write_bytes(proto.SerializeToString())
    assert_equal(inlay.InferenceSession(model).run(None, feed), stock.on_cpu(model, feed))
    assert_holds(json.loads(command("explain", model, "--json").stdout), json.loads(PLAN_FORMAT_1))
