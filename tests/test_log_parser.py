"""Reading the plugin's log. tests/test_contracts.py holds the real one to the same form."""

from onnx_inlay.targets.protocol import Group
from onnx_inlay.targets.qnn.log_parser import groups_in_log, objection


def record(kind, names, reason=None):
    members = "".join(f"\tOperator type: Op Node name: {name} Node index: 0\n" for name in names)
    opening = (
        f"Validation {'FAILED' if reason else 'PASSED'} for {len(names)} nodes in {kind} (Op) :\n"
    )
    return opening + members + (f"\tREASON : {reason}" if reason else "")


def test_nodes_that_onnx_runtime_added_are_left_out_and_renamed_ones_are_found():
    names = ["inlay_node_3__token_7", "Transpose_token_1", "inlay_node_1_"]
    assert groups_in_log([record("GeluFusion", names)]) == [Group((1, 3), "GeluFusion")]


def test_a_refusal_loses_its_source_position_and_gains_the_back_ends_code():
    detail = "QNN.backendValidateOpConfig() failed for node `x` of type `y` with error code 3110"
    refusal = record("OrtNodeUnit", ["inlay_node_0_"], "pad.cc:12 Check Unsupported mode.")
    why = "Unsupported mode (the backend's validation gave error code 3110)"
    assert groups_in_log([detail, refusal]) == [Group((0,), None, why)]


def test_the_second_pass_decides_and_a_fusion_from_the_first_stays_whole():
    first = [
        record("OrtNodeUnit", ["inlay_node_0_"], "no"),
        record("Shuffle", ["inlay_node_1_", "inlay_node_2_"]),
    ]
    second = [record("OrtNodeUnit", [f"inlay_node_{n}_"]) for n in range(3)]
    log = ["GetCapability pass 1", *first, "GetCapability pass 2", *second]
    assert groups_in_log(log) == [Group((0,)), Group((1, 2), "Shuffle")]


def test_only_a_refusal_that_asks_for_a_constant_is_taken_for_one():
    assert objection("QNN doesn't support dynamic pads") == "variable input"
    assert objection("Pad mode only support constant, reflect and edge") == "other"
    assert objection("Operators of type `Sinh` are not supported by QNN EP") == "op"
