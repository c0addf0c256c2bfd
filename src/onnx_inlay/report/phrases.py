"""Phrases that the terminal view and the page share."""

from collections import Counter
from itertools import takewhile

from onnx_inlay._version import __version__
from onnx_inlay.artifact.plan import (
    Blocker,
    ErrorGrowth,
    OutputCheck,
    OutputLoss,
    Plan,
    Repair,
    Rewrite,
    Variant,
    Verification,
)
from onnx_inlay.artifact.tradeoffs import SlowPart
from onnx_inlay.ort.versions import is_newer
from onnx_inlay.report import interface

_MOST_RANGES = 3
_EXACT = 200.0
_SLIGHT_SHARE = 0.001
_LEAST_SHARE, _SHARE_PER_ROUND_TRIP = 0.2, 0.02
"""A rule of thumb for what the NPU must take to be worth using. The CPU has no estimate."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def work(macs: float) -> str:
    return _scaled(macs, 1000, ("MACs", "kMACs", "MMACs", "GMACs", "TMACs"))


def decibels(snr_db: float) -> str:
    return "an exact match" if snr_db >= _EXACT else f"{snr_db:.1f} dB"


def share(part: int, whole: int) -> str:
    """Never rounds to all or nothing."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"


def verdict(plan: Plan) -> str:
    if not (on_npu := plan.npu_partitions):
        if any("--quantize" in blocker.next_step for blocker in plan.blockers[:1]):
            return f"This is no use on {plan.target.soc}: its NPU takes nothing without --quantize."
        verb = "can run" if plan.blockers else "runs"
        return f"Nothing {verb} on the NPU: every node is on the CPU."
    macs = [sum(partition.macs for partition in side) for side in (on_npu, plan.partitions)]
    nodes = sum(node.device == "npu" for node in plan.nodes)
    rest = (
        plural(len(plan.nodes) - nodes, "node"),
        plural(len(plan.partitions) - len(on_npu), "partition"),
    )
    on_cpu = f" The CPU runs {rest[0]} in {rest[1]}." if len(on_npu) < len(plan.partitions) else ""
    if on_cpu and nodes == len(plan.nodes):
        on_cpu = " The CPU only converts what crosses."
    return (
        f"The NPU takes {share(*macs)} of the estimated compute "
        f"({nodes:,} of {plural(len(plan.nodes), 'node')}) in {plural(len(on_npu), 'partition')}. "
        f"{size(boundary_bytes(plan))} cross its boundaries in each run.{on_cpu}"
    )


def notes(plan: Plan) -> list[str]:
    """The plan's own, and what follows from its numbers."""
    in_float = (
        f"The NPU runs {plural(len(plan.in_float), 'quantised node')} in float, as it refuses the "
        f"quantised form: {some(plan.in_float, 1)}."
    )
    found = plan.verification
    held = [scope(found)] if found and (found.ranges or found.demands) else []
    return [
        *held,
        *plan.notes,
        *[in_float] * bool(plan.in_float),
        *_whether_it_pays(plan),
        *interface.advice(plan),
        *_age(plan),
    ]


def _age(plan: Plan) -> list[str]:
    is_verified = plan.verification is not None and plan.verification.status == "verified"
    if not is_verified or (plan.release and not is_newer(__version__, plan.release)):
        return []
    return [
        "It was verified by an earlier release of onnx-inlay, which looked for fewer faults. "
        "Compile it again to have today's checks."
    ]


def _whether_it_pays(plan: Plan) -> list[str]:
    count = len(plan.npu_partitions)
    if count and plan.npu_share < min(_LEAST_SHARE + _SHARE_PER_ROUND_TRIP * count, 0.5):
        return [
            "The CPU alone is probably the better choice, as the NPU gets little work for its "
            "round trips. Ship the source, or pass --max-partitions 0."
        ]
    slight, what = _slight_partitions(plan)
    if slight in (0, count):
        return []
    return [f"--max-partitions {count - slight} would drop {plural(slight, 'partition')} {what}."]


def _slight_partitions(plan: Plan) -> tuple[int, str]:
    """Count those that `--max-partitions` drops first, for as long as each is slight."""
    parts, found = sorted(plan.npu_partitions, key=lambda part: part.macs), plan.speed
    if found and found.device_ms and found.call_ms and found.estimate_us:
        working = found.device_ms.typical - len(parts) * found.call_ms
        times = (working * (part.estimate_us or 0) / found.estimate_us for part in parts)
        what = (
            f"whose work is estimated at less than the {found.call_ms:.2g} ms of a call to the NPU"
        )
        return len([*takewhile(bool, (time < found.call_ms for time in times))]), what
    least = _SLIGHT_SHARE * sum(part.macs for part in plan.partitions)
    slight = sum(part.macs < least for part in parts)
    return slight, f"with under {_SLIGHT_SHARE:.1%} of the compute{' each' * (slight > 1)}"


def speed(plan: Plan) -> list[str]:
    """The estimate, and what it leaves out."""
    if plan.chat or not (plan.npu_partitions and (found := plan.speed)):
        return []
    figure = f"{found.estimate_us:,} us on {found.reference_chip}"
    opening = f"Estimated NPU time: {figure}, by Qualcomm's model. {plan.target.soc} has no figure."
    if ms := found.device_ms:
        opening = (
            f"Estimated NPU time: about {_ms(ms.typical)} ms on {plan.target.soc} "
            f"({_ms(ms.low)} to {_ms(ms.high)}), from Qualcomm's figure of {figure}."
        )
    has_cpu = len(plan.partitions) > len(plan.npu_partitions)
    left_out = "the CPU's nodes and the crossings" if has_cpu else "copying inputs and outputs"
    sentences = [f"{opening} Nothing was measured, and this leaves out {left_out}."]
    if found.untuned_us > found.estimate_us:
        before = "quantising and tuning" if plan.precision else "the rewrites for speed"
        sentences.append(f"Before {before} it was {found.untuned_us:,} us.")
    if found.uncosted_ops:
        where = f", at {some(found.uncosted, 2)}" if found.uncosted else ""
        ops = plural(found.uncosted_ops, "op")
        sentences.append(f"The estimate has no cost for {ops}{where}, so it is less sure.")
    return sentences


def holding(blocker: Blocker, plan: Plan) -> str:
    """What a blocker costs."""
    costs = []
    if blocker.partitions_saved:
        costs.append(plural(blocker.partitions_saved, "partition"))
    total = sum(partition.macs for partition in plan.partitions)
    if blocker.macs > _SLIGHT_SHARE * total:
        costs.append(f"{share(blocker.macs, total)} of the compute")
    verb = "hold" if blocker.op_types[1:] else "holds"
    cost = f"costs {' and '.join(costs)}" if costs else "costs next to nothing"
    return f"{some(blocker.op_types)} {verb} back {plural(len(blocker.nodes), 'node')}: {cost}"


def cpu_total(plan: Plan) -> str:
    held = sum(len(blocker.nodes) for blocker in plan.blockers)
    on_cpu = sum(node.device == "cpu" for node in plan.nodes)
    if on_cpu == 1:
        return "the CPU's one node"
    return f"{'all' if held == on_cpu else f'{held:,}'} of the CPU's {on_cpu:,} nodes"


def boundary_bytes(plan: Plan) -> int:
    return sum(part.input_bytes + part.output_bytes for part in plan.npu_partitions)


def verification(plan: Plan) -> str:
    if (found := plan.verification) is None:
        return "This is a plan: nothing was built or verified."
    return status(found, bool(plan.npu_partitions))


def status(found: Verification, on_npu: bool = True) -> str:
    if found.status == "not verified":
        risk = (
            " Its answers may be wrong with no sign, as the NPU's faults raise no error." * on_npu
        )
        return f"Built, but not verified: {found.reason}.{risk}"
    device = ("NPU" if found.host == "npu" else found.host) if on_npu else "CPU"
    opening = f"{found.status.capitalize()} on the {device} with {found.inputs}"
    if found.status == "verified" and not on_npu:
        opening = f"On the CPU alone, it gives the source's answers with {found.inputs}"
    if found.status != "verified":
        return f"{opening}: {found.reason}."
    score = "" if found.snr_db is None else f": {decibels(found.snr_db)} against the source"
    if found.outputs and all(check.metric != "snr" for check in found.outputs):
        score = f": {output_score(min(found.outputs, key=lambda check: check.score or 0))}"
    score += "" if found.metric is None else f", and the metric is {found.metric:.6g} at worst"
    caveat = f" Note that {found.reason}." if found.reason else ""
    if decoding := found.decoding:
        agreement = f"{decoding.agreeing} of {plural(decoding.tokens, 'position')}"
        caveat += f" Decoding scores {decibels(decoding.snr_db)}, "
        caveat += f"and the next token agrees at {agreement}."
    return f"{opening}{score}.{caveat}"


def scope(found: Verification) -> str:
    """Say in one line for which inputs a result holds, and to which marks."""
    alike: dict[str, list[str]] = {}
    for each in found.ranges:
        ends = f"{_figure(each.low)} to {_figure(each.high)}"
        alike.setdefault(ends + (" (given)" if each.source == "given" else ""), []).append(
            each.name
        )
    shown = [f"{some(names, 2)} from {ends}" for ends, names in alike.items()]
    if len(shown) > _MOST_RANGES:
        shown[_MOST_RANGES:] = ["others as --json lists"]
    marks = str(found.demands) if found.demands else "the usual marks"
    effort = f", with --effort {found.effort}" if found.effort not in (None, "normal") else ""
    return f"Checked for {', '.join(shown) or 'its feeds'}; held to {marks}{effort}."


def _figure(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.3g}"


def output_score(check: OutputCheck) -> str:
    if check.score is None:
        return "random, so not compared"
    if check.metric != "snr":
        return f"{share(round(1e4 * check.score), 10_000)} of the {check.metric} agree"
    return decibels(check.score)


def output_check(check: OutputCheck) -> str:
    """A score with its pass mark."""
    mark, part = check.pass_mark, check.worst_slice_db
    if mark is None:
        return output_score(check)
    if check.metric != "snr":
        return f"{output_score(check)} (needs {mark:.0%})"
    worst = f", and {part:.1f} dB in its worst slice" if part is not None and part < _EXACT else ""
    return f"{output_score(check)} (needs {mark:g} dB){worst}"


def output_loss(loss: OutputLoss) -> str:
    def side(snr_db: float, top1: float | None) -> str:
        return decibels(snr_db) + ("" if top1 is None else f" and {top1:.0%} of the top answers")

    quantised = side(loss.source_db, loss.source_top1)
    compiled = side(loss.artifact_db, loss.artifact_top1)
    part = loss.source_slice_db
    worst = f"; its worst slice has {part:.1f} dB" if part is not None and part < _EXACT else ""
    return f"{loss.name}: {quantised} after quantising, then {compiled} after compiling{worst}"


def growth(place: ErrorGrowth) -> str:
    return f"falls {place.lost_db:.1f} dB to {place.snr_db:.1f} dB at {place.node} ({place.tensor})"


def dims(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def variant(found: Variant) -> str:
    placed = f"{found.npu_share:.1%} in {plural(found.npu_partitions, 'partition')}"
    score = None if found.snr_db is None else decibels(found.snr_db)
    return f"{found.file or dims(found.dims)}: " + ", ".join(
        filter(None, [placed, found.status, score])
    )


def rewrite(found: Rewrite) -> str:
    facts = ["exact" if found.exact else "approximate"]
    if saved := found.saved_us:
        facts.append(f"{'saves' if saved > 0 else 'costs'} an estimated {abs(saved):,} us")
    return f"{found.rule} ({', '.join(facts)})"


def slow_part(part: SlowPart) -> str:
    each = f" in each of {part.copies} copies" * (part.copies > 1)
    spill = f", and spills {size(part.spilt_bytes)}" * bool(part.spilt_bytes)
    return f"{part.estimate_us:,} us{each}{spill}"


def fusion_counts(plan: Plan) -> dict[str, str]:
    """For each kind: how many have each status, and how many the stock plugin splits."""
    counts: dict[str, Counter[str]] = {}
    for fusion in plan.fusions:
        counts.setdefault(fusion.kind, Counter())[fusion.status] += 1
    split = Counter(fusion.kind for fusion in plan.fusions if fusion.split_by_units)
    return {
        kind: ", ".join(f"{count} {status}" for status, count in found.most_common())
        + (f"; the stock plugin would have split {split[kind]}" if split[kind] else "")
        for kind, found in sorted(counts.items(), key=lambda item: -item[1].total())
    }


def repair(found: Repair) -> str:
    places = f", in {found.copies} places" if found.copies > 1 else ""
    return f"{found.fault}; {found.cure}{places}"


def some(names: list[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def _ms(milliseconds: float) -> str:
    """Two digits, which is all that an estimate deserves."""
    return f"{float(f'{milliseconds:.2g}'):,g}"


def _scaled(count: float, step: int, units: tuple[str, ...]) -> str:
    power = sum(count >= step**exponent for exponent in range(1, len(units)))
    return f"{count / step**power:.1f} {units[power]}" if power else f"{count:.0f} {units[0]}"
