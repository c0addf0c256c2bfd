"""What a report says of a verification: its scores, its scope, and the outputs in doubt."""

from onnx_inlay.artifact.plan import ErrorGrowth, OutputCheck, OutputLoss, Plan, Verification
from onnx_inlay.compiler.compare.marks import BIT, USABLE
from onnx_inlay.report.phrases import decibels, joined, share, some

_MOST_RANGES = 3
_BY_ITS_TASK = "--metric FILE.py:FUNCTION and --min-metric X judge it by its task."


def where(found: Verification, *, on_npu: bool = True) -> str:
    """Say on what it ran, and with which feeds."""
    device = "NPU" if found.host == "npu" else found.host
    return f"on the {device if on_npu else 'CPU'} with {found.inputs}"


def status(found: Verification) -> str:
    """Give the result in one paragraph, for `inlay verify`."""
    if found.status == "not verified":
        return f"Not verified: {found.reason}."
    opening = f"{found.status.capitalize()} {where(found)}"
    if found.status != "verified":
        return f"{opening}: {found.reason}."
    score = str(worst_score(found))
    return joined(
        f"{opening}: {score} {against(score)}.", metric(found), decoding(found), caveat(found)
    )


def against(score: str) -> str:
    return "against the source" if score.endswith("dB") else "with the source"


def worst_score(found: Verification) -> str | None:
    compared = [check for check in found.outputs if check.score is not None]
    shares = [check for check in compared if check.metric != "snr"]
    failed = [check for check in shares if not check.passed]
    if failed or (shares and len(shares) == len(compared)):
        return output_score(min(failed or shares, key=lambda check: check.score or 0))
    return None if found.snr_db is None else decibels(found.snr_db)


def metric(found: Verification) -> str | None:
    return None if found.metric is None else f"Your metric is {found.metric:.6g} at worst."


def decoding(found: Verification) -> str | None:
    if (turns := found.decoding) is None:
        return None
    return (
        f"In two turns with the compiled files, the next token is the source's at "
        f"{turns.agreeing} of {turns.tokens} positions."
    )


def caveat(found: Verification) -> str | None:
    return f"Note that {found.reason}." if found.reason and found.status == "verified" else None


def ranges(found: Verification) -> list[str]:
    """List the values of the inputs for which a result holds."""
    alike: dict[str, list[str]] = {}
    for each in found.ranges:
        given = " (given)" if each.source == "given" else ""
        ends = f"{_figure(each.low)} to {_figure(each.high)}{given}"
        alike.setdefault(ends, []).append(each.name)
    shown = [f"{some(names, 2)} from {ends}" for ends, names in alike.items()]
    if len(shown) > _MOST_RANGES:
        shown[_MOST_RANGES:] = ["others as --json lists"]
    return shown


def marks(found: Verification) -> str:
    effort = f", with --effort {found.effort}" if found.effort not in (None, "normal") else ""
    return f"held to {found.demands or 'the usual marks'}{effort}"


def output_score(check: OutputCheck) -> str:
    if check.score is None:
        return "random, so not compared"
    if check.metric != "snr":
        return f"{share(round(1e4 * check.score), 10_000)} of the {check.metric} agree"
    return decibels(check.score)


def output_check(check: OutputCheck) -> str:
    """Give a score with its pass mark."""
    mark, part = check.pass_mark, check.worst_slice_db
    if mark is None:
        return output_score(check)
    if check.metric != "snr":
        return f"{output_score(check)} (needs {mark:.0%})"
    is_lower = part is not None and part < (check.score or 0)
    worst = f", and {part:.1f} dB in its worst slice" if is_lower else ""
    return f"{output_score(check)} (needs {mark:g} dB){worst}"


def in_doubt(found: Verification | None) -> list[OutputCheck]:
    """List the outputs that failed, were not compared or only just passed, the worst first."""
    checks = (
        each for each in (found.outputs if found else ()) if each.is_marginal or not each.passed
    )
    return sorted(checks, key=lambda check: (check.passed is not False, check.score or 0))


def flags_to_try(check: OutputCheck, plan: Plan) -> str:
    """Say how to settle an output that is in doubt."""
    found = plan.verification
    assert found is not None
    if check.passed is None:
        return "Export the model with its random values as an input, so that it can be compared."
    deeper = "--effort thorough looks further for a cause."
    return joined(
        _to_score_more(check, plan, found),
        deeper if found.effort in ("quick", "normal") else None,
        _BY_ITS_TASK if found.demands.min_metric is None else None,
    )


def _to_score_more(check: OutputCheck, plan: Plan, found: Verification) -> str | None:
    is_fixed = plan.precision is not None and plan.precision.asked != "auto"
    choosing = "--quantize auto " if is_fixed else ""
    if not check.passed and found.demands.min_snr is not None:
        return f"Ask for less, or compile it with {choosing}{found.demands} and these --inputs."
    if not check.passed and found.host != "emulator":
        return (
            "Compile it on such a device if you can, or keep the output's nodes off it with --cpu."
        )
    if not check.passed:
        return f"Compile it with {choosing}--inputs like these, so that it is held to them too."
    if (check.worst_slice_db or 0) < USABLE.slice:
        return "--quantize auto holds each slice to a mark." if is_fixed else None
    return f"{choosing}--min-snr {(check.score or 0) + BIT:.0f} demands half the error."


def output_nodes(check: OutputCheck, plan: Plan) -> list[str]:
    """Give an output's last layer. For several variants, its name follows a file's."""
    known = plan.output_nodes
    return known.get(check.name) or known.get(check.name.partition(": ")[2], [])


def output_loss(loss: OutputLoss) -> str:
    def side(snr_db: float, top1: float | None) -> str:
        return decibels(snr_db) + ("" if top1 is None else f" and {top1:.0%} of the top answers")

    quantised = side(loss.source_db, loss.source_top1)
    compiled = side(loss.artifact_db, loss.artifact_top1)
    part = loss.source_slice_db
    worst = (
        f"; its worst slice has {part:.1f} dB" if part is not None and part < loss.source_db else ""
    )
    return f"{loss.name}: {quantised} after quantising, then {compiled} after compiling{worst}"


def growth(place: ErrorGrowth) -> str:
    return f"falls {place.lost_db:.1f} dB to {place.snr_db:.1f} dB at {place.node} ({place.tensor})"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.3g}"
