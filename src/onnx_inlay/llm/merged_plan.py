"""Make one plan, in the names of the user's own nodes, of those of the files that a pass runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx_inlay.artifact.flow import Branch, Crossing
from onnx_inlay.artifact.plan import Blocker, Node, Partition, Plan, Repair, Rewrite
from onnx_inlay.artifact.tradeoffs import Speed
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.llm import attention, plain_forms
from onnx_inlay.llm.draft import ON_HOST, origin_of
from onnx_inlay.llm.models import Design

_LOOKED_UP = Reason(
    "it is part of the embedding, which reads one row for each token",
    "Nothing is needed: the NPU would have to hold the whole table.",
)
_AS_ASKED = Reason(
    "the flags keep attention on the CPU, which splits every layer",
    "Pass --attention npu in their place.",
)
_LACKING = Reason("the NPU's form of attention lacks one of its features", "No flag helps.")
_UPKEEP = "it counts tokens, makes the mask or writes the cache"
_FOLDED = "folded away, as the compiled models need no mask and hold their own constants"
_Numbers = Sequence[Sequence[int]]
"""For each file, the new numbers of its partitions."""


def merged(design: Design, plans: Sequence[Plan]) -> Plan:
    partitions, numbers = _in_a_row(plans)
    parts = _parts(plans, numbers)
    fallback = next((each for each in partitions if each.device == "npu"), partitions[0])
    nodes = [
        _row(name, op_type, parts[name], design)
        if name in parts
        else _folded(name, op_type, fallback)
        for name, op_type in design.network.source_nodes.items()
    ]
    for node in nodes:
        for index in node.partitions:
            partitions[index].nodes.append(node.name)

    blocking = [each for plan in plans for each in plan.blockers]
    by_choice = [each for plan in plans for each in plan.left_on_cpu]
    blockers = _blockers([*blocking, *by_choice], nodes, design)
    causes = {_AS_ASKED.cause, _LACKING.cause, *(each.cause for each in blocking)}
    return replace(
        plans[0],
        model=design.network.decoder.model.name,
        partitions=partitions,
        nodes=nodes,
        fusions=[replace(each, nodes=_users(each.nodes)) for p in plans for each in p.fusions],
        blockers=[each for each in blockers if each.cause in causes],
        left_on_cpu=[each for each in blockers if each.cause not in causes],
        repairs=[_repair(each) for plan in plans for each in plan.repairs],
        rewrites=_rewrites(each for plan in plans for each in plan.rewrites),
        notes=[*dict.fromkeys(note for plan in plans[1:-1] for note in plan.notes)],
        in_float=_users(name for plan in plans for name in plan.in_float),
        speed=_speed(plans),
        interface=None,
        interface_advice=[],
        crossings=_crossings(plans, numbers),
        branches=_branches(plans, numbers, nodes),
        output_nodes={name: _users(last) for name, last in plans[-1].output_nodes.items()},
    )


def _in_a_row(plans: Sequence[Plan]) -> tuple[list[Partition], _Numbers]:
    """Number all the partitions. Neighbours on the CPU become one."""
    partitions: list[Partition] = []
    numbers: list[list[int]] = []
    for plan in plans:
        numbers.append([])
        for each in plan.partitions:
            if each.device == "cpu" and partitions and partitions[-1].device == "cpu":
                last = partitions.pop()
                each = replace(each, input_bytes=last.input_bytes, macs=last.macs + each.macs)
            numbers[-1].append(len(partitions))
            partitions.append(replace(each, index=len(partitions), nodes=[]))
    return partitions, numbers


def _parts(plans: Sequence[Plan], numbers: _Numbers) -> dict[str, list[Node]]:
    """List the nodes that each of the user's became."""
    parts: dict[str, list[Node]] = {}
    for plan, own in zip(plans, numbers, strict=True):
        for node in plan.nodes:
            if not node.folded and node.op_type not in (QUANTISE, DEQUANTISE):
                places = [own[index] for index in node.partitions]
                moved = replace(node, partition=own[node.partition], partitions=places)
                parts.setdefault(origin_of(node.name), []).append(moved)
    return parts


def _crossings(plans: Sequence[Plan], numbers: _Numbers) -> list[Crossing]:
    """One file's output is the input of that name in the files after it."""
    outputs: dict[str, Crossing] = {}
    found: list[Crossing] = []
    for plan, own in zip(plans, numbers, strict=True):
        for each in plan.crossings:
            source, target = (
                None if end is None else own[end] for end in (each.source, each.target)
            )
            if source is None and each.tensor in outputs:
                source = outputs[each.tensor].source
            moved = replace(each, source=source, target=target)
            if target is None:
                outputs[each.tensor] = moved
            else:
                found.append(moved)
    read = {each.tensor for each in found}
    found += (each for name, each in outputs.items() if name not in read)
    return [each for each in dict.fromkeys(found) if each.source != each.target]


def _branches(plans: Sequence[Plan], numbers: _Numbers, nodes: Sequence[Node]) -> list[Branch]:
    causes = {node.name: node.reason for node in nodes if node.device == "cpu"}
    found = []
    for plan, own in zip(plans, numbers, strict=True):
        for each in plan.branches:
            names = [name for name in _users(each.nodes) if name in causes]
            cause = str(causes[names[0]]) if names else each.cause
            only_converts = {*each.op_types} <= {QUANTISE, DEQUANTISE}
            if not (names or only_converts) and any(n.endswith(ON_HOST) for n in each.nodes):
                cause = _UPKEEP
            found.append(replace(each, partition=own[each.partition], nodes=names, cause=cause))
    return found


def _row(name: str, op_type: str, parts: Sequence[Node], design: Design) -> Node:
    telling = [part for part in parts if part.macs] or parts
    host = max(telling, key=lambda part: (part.device == "cpu", part.macs))
    spelt = op_type == plain_forms.ATTENTION and len(parts) > 1
    row = replace(
        host,
        name=name,
        op_type=op_type,
        macs=sum(part.macs for part in parts),
        note=f"spelt out as {len(parts)} nodes" if spelt else host.note,
        devices=sorted({each for part in telling for each in part.devices}, reverse=True),
        partitions=sorted({index for part in telling for index in part.partitions}),
    )
    if not host.name.endswith(ON_HOST):
        return row
    why = _by_design(name, design)
    return replace(row, reason=why.cause, next_step=why.next_step)


def _folded(name: str, op_type: str, beside: Partition) -> Node:
    reason = _FOLDED if beside.device == "cpu" else None
    return Node(
        name, op_type, beside.device, beside.index, None, reason, None, 0, _FOLDED, folded=True
    )


def _by_design(name: str, design: Design) -> Reason:
    if name in design.pinned:
        return Reason(reasons.pinned(design.pinned[name]).cause, "Drop that flag.")
    if design.network.source_nodes[name] != plain_forms.ATTENTION:
        return _LOOKED_UP
    obstacles = (attention.obstacle(layer.attention) for layer in design.network.layers)
    return _LACKING if any(obstacles) else _AS_ASKED


def _blockers(found: Iterable[Blocker], nodes: Sequence[Node], design: Design) -> list[Blocker]:
    """Give one for each cause. Nodes that we kept on the CPU get our reason, and not a refusal."""
    on_cpu = {node.name: node for node in nodes if node.device == "cpu"}
    by_cause: dict[tuple[str, str], dict[str, None]] = {}
    saved = dict.fromkeys((_AS_ASKED.cause, _LACKING.cause), len(design.network.layers))
    for each in found:
        for name in (name for name in each.nodes if origin_of(name) in on_cpu):
            why = Reason(each.cause, each.next_step)
            why = _by_design(origin_of(name), design) if name.endswith(ON_HOST) else why
            by_cause.setdefault((why.cause, why.next_step), {})[origin_of(name)] = None
        saved[each.cause] = saved.get(each.cause, 0) + each.partitions_saved
    return sorted(_of_causes(by_cause, on_cpu, saved), key=lambda each: -each.macs)


def _of_causes(
    by_cause: Mapping[tuple[str, str], Iterable[str]],
    on_cpu: Mapping[str, Node],
    saved: Mapping[str, int],
) -> Iterator[Blocker]:
    for (cause, step), names in by_cause.items():
        held = sorted((on_cpu[name] for name in names), key=lambda node: -node.macs)
        op_types = [*dict.fromkeys(node.op_type for node in held)]
        costs = saved.get(cause, 0), sum(node.macs for node in held)
        yield Blocker(op_types[0], cause, step, list(names), *costs, op_types)


def _repair(found: Repair) -> Repair:
    nodes, moved, changed = map(_users, (found.nodes, found.moved, found.changed))
    return replace(found, nodes=nodes, moved=moved, changed=changed)


def _rewrites(found: Iterable[Rewrite]) -> list[Rewrite]:
    alike: dict[tuple[str, str], Rewrite] = {}
    for each in found:
        earlier = alike.get((each.rule, each.why))
        names = [*(earlier.nodes if earlier else ()), *_users(each.nodes)]
        alike[each.rule, each.why] = replace(each, nodes=names)
    return list(alike.values())


def _speed(plans: Sequence[Plan]) -> Speed | None:
    """The factors for a chip's milliseconds do not fit language models, so those are left out."""
    speeds = [plan.speed for plan in plans if plan.npu_partitions]
    found = [each for each in speeds if each]
    if not found or len(found) < len(speeds):
        return None
    total = sum(each.estimate_us for each in found)
    uncosted = _users(name for each in found for name in each.uncosted)
    counts = sum(each.uncosted_ops for each in found), sum(each.spilt_bytes for each in found)
    return Speed(total, total, None, uncosted, *counts, found[0].reference_chip)


def _users(names: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(filter(None, map(origin_of, names)))]
