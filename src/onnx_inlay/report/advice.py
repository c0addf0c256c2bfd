"""The one thing to do next, and what else a reader should know."""

from onnx_inlay._version import __version__
from onnx_inlay.artifact.plan import Blocker, Plan, Verification
from onnx_inlay.feeds.seeded import SEEDED
from onnx_inlay.ort.versions import is_newer
from onnx_inlay.report import accuracy, interface, placement, precisions
from onnx_inlay.report.phrases import joined, plural, some

_VERIFY = "`inlay verify ARTIFACT --source MODEL`"
_ON_A_DEVICE = (
    f"Run {_VERIFY} on a device before you ship. If it has no Python, use --save-feeds and "
    "--captured."
)


def next_step(plan: Plan) -> str:
    """Being right comes first, then being fast, and then proof from a device."""
    found = plan.verification
    if found is None:
        return _to_be_faster(plan) or "Run `inlay compile` with the same flags."
    if not plan.npu_partitions:
        return _to_be_faster(plan) or "Ship the source."
    return _to_be_right(plan, found) or _to_be_faster(plan) or _to_be_sure(plan, found)


def notes(plan: Plan) -> list[str]:
    """Give the plan's own, and those that follow from its numbers, but for the next step."""
    found = [
        plan.verification and accuracy.caveat(plan.verification),
        *plan.notes,
        _in_float(plan),
        precisions.few_feeds(plan),
        placement.better_on_the_cpu(plan) or placement.slight_partitions(plan),
        *interface.advice(plan),
        _age(plan),
    ]
    step = next_step(plan)
    return [note for note in found if note and note != step]


def _to_be_right(plan: Plan, found: Verification) -> str | None:
    if found.status == "not verified":
        return _ON_A_DEVICE if found.host == "compile-only" else f"Check it with {_VERIFY}."
    if found.status == "failed" and not found.outputs:
        return "Run `inlay doctor` here. If that passes, compile it again."
    if plan.chat and found.status == "failed":
        return "Check that --source is the folder that it was compiled from, or compile it again."
    if doubted := accuracy.in_doubt(found):
        return f"Look at output {doubted[0].name!r}. {accuracy.flags_to_try(doubted[0], plan)}"
    if found.status != "verified":
        return "Compile it again with other --inputs, or judge it with --metric and --min-metric."
    return None


def _to_be_faster(plan: Plan) -> str | None:
    costly = (each for each in plan.blockers if placement.is_costly(each, plan))
    for blocker in filter(_has_a_flag, costly if plan.npu_partitions else plan.blockers):
        return f"Cure the blocker {some(blocker.op_types)}. {blocker.next_step}"
    return placement.better_on_the_cpu(plan)


def _has_a_flag(blocker: Blocker) -> bool:
    """The adviser follows a flag that helps with what its trial gave. It cannot try them all."""
    return "Planned " in blocker.next_step or "--quantize" in blocker.next_step


def _to_be_sure(plan: Plan, found: Verification) -> str:
    if (times := found.latency_seconds) and times["cpu"] <= times["npu"]:
        return "Ship the source, as the CPU alone is faster on this device."
    if found.host != "emulator":
        return "Ship it."
    if plan.chat:
        return f"Run {_VERIFY} on a device before you ship."
    is_made_up = str(found.inputs).startswith(SEEDED)
    real = "Give --inputs real feeds, as these were made up." if is_made_up else None
    return precisions.few_feeds(plan) or joined(real, _ON_A_DEVICE)


def _in_float(plan: Plan) -> str | None:
    if not plan.in_float:
        return None
    return (
        f"The NPU runs {plural(len(plan.in_float), 'quantised node')} in float, as it refuses the "
        f"quantised form: {some(plan.in_float, 1)}."
    )


def _age(plan: Plan) -> str | None:
    is_verified = plan.verification is not None and plan.verification.status == "verified"
    if not is_verified or (plan.release and not is_newer(__version__, plan.release)):
        return None
    return (
        "It was verified by an earlier release of onnx-inlay, which looked for fewer faults. "
        "Compile it again to have today's checks."
    )
