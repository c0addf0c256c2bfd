"""Read the plugin's answers: its log of what it would build, and its trace of what it built."""

import re
from collections.abc import Iterable
from typing import Any

from onnx_inlay.targets.abilities import Objection
from onnx_inlay.targets.protocol import Group, node_position

_PASS = re.compile(r"GetCapability pass (\d)")
_VERDICT = re.compile(r"Validation (PASSED|FAILED) for \d+ nodes in (\S+)")
_MEMBER = re.compile(r"^\tOperator type: \S+ Node name: (.*) Node index: \d+$", re.MULTILINE)
_LONE_UNIT = "OrtNodeUnit"
_DETAIL = re.compile(r"QNN\.backendValidateOpConfig\(\) failed.*? with error code (\d+)")


def is_relevant(message: str) -> bool:
    return message.startswith(("Validation ", "GetCapability pass", "QNN.backendValidate"))


def groups_in_log(messages: Iterable[str]) -> list[Group]:
    """The plugin is asked before and after the NHWC transform, and its answers differ."""
    passes: list[list[Group]] = [[], []]
    current, code = passes[0], None
    for message in messages:
        if started := _PASS.match(message):
            current = passes[started[1] != "1"]
        elif detail := _DETAIL.match(message):
            code = detail[1]
        elif verdict := _VERDICT.match(message):
            body, _, reason = message.partition("\tREASON : ")
            if code and code not in reason:
                reason += f" (the backend's validation gave error code {code})"
            refusal = _tidy(reason) if verdict[1] == "FAILED" else None
            if nodes := _positions(_MEMBER.findall(body)):
                current.append(Group(nodes, _kind(verdict[2]), refusal))
            code = None
    return _combine(*passes)


def objection(refusal: str) -> Objection:
    if re.search(r"of type .*not supported|filtered off", refusal, re.IGNORECASE):
        return "op"
    if re.search(
        r"dynamic|initializer|static|\b(be|a|an|not|non)[ -]const", refusal, re.IGNORECASE
    ):
        return "variable input"
    return "other"


def fusions_in_trace(trace: Any) -> list[Group]:
    built = {
        Group(nodes, kind): None
        for graph in trace["subgraph_traces"]
        for op in graph["op_mappings"]
        if (kind := _kind(op["node_group_type"]))
        and (nodes := _positions(s["name"] for s in op["sources"] if s["type"] == "OP"))
    }
    return list(built)


def _combine(first: list[Group], second: list[Group]) -> list[Group]:
    """The second pass decides. A group from the first stays whole unless the second refuses it."""
    groups: dict[int, Group] = {}
    home: dict[int, int] = {}
    for index, group in enumerate(second + first):
        overlaps = sorted({home[node] for node in group.nodes if node in home})
        if overlaps and (group.refusal or any(groups[other].refusal for other in overlaps)):
            nodes = tuple(node for node in group.nodes if node not in home)
            refusal = group.refusal or next(filter(None, (groups[o].refusal for o in overlaps)))
            group = Group(nodes, None, refusal)
        elif overlaps:
            parts = [*(groups.pop(other) for other in overlaps), group]
            nodes = tuple(sorted({node for part in parts for node in part.nodes}))
            group = Group(nodes, next(filter(None, (part.fusion for part in parts)), None))
        if group.nodes:
            groups[index] = group
            home.update(dict.fromkeys(group.nodes, index))
    return sorted(groups.values(), key=lambda group: group.nodes)


def _positions(names: Iterable[str]) -> tuple[int, ...]:
    """Nodes that ONNX Runtime added, such as Transposes, are left out."""
    return tuple(sorted({found for found in map(node_position, names) if found is not None}))


def _kind(group_type: str) -> str | None:
    return None if group_type == _LONE_UNIT else group_type


def _tidy(reason: str) -> str:
    reason = re.sub(r"\w+ node `[^`]*` will not be assigned to QNN EP\.", "", reason)
    reason = re.sub(r"Node name: .*", "", reason)
    reason = re.sub(
        r"\S+\.(?:cc|h):\d+ \w+ |(?:for node )?`?(?:\S*\|)?inlay_node_\w+`? ?", "", reason
    )
    return " ".join(reason.split()).replace(". (", " (").rstrip(".") or "no reason given"
