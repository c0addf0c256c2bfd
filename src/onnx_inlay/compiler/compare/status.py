"""What the evidence on an artifact amounts to. No other code decides a status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_inlay.artifact.plan import Demands, OutputCheck, Status, Verification
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.marks import (
    CLEAN,
    FAR_WORSE,
    GOOD,
    USABLE,
    USABLE_DIVERGENCE,
    Marks,
    Quantised,
    are_lowered,
    output_marks,
)
from onnx_inlay.compiler.compare.metrics import BROKEN, Score


@dataclass(frozen=True, slots=True)
class Evidence:
    """What ran, and what it scored."""

    host: str | None = None
    inputs: str | None = None
    unchecked: str | None = None
    """Why nothing was compared."""
    failure: str | None = None
    """Why it did not run."""
    verdicts: Mapping[str, Verdict | None] = field(default_factory=dict)
    """On each output. A random one has none."""
    quantised: Quantised = "no"
    metric: float | None = None
    divergence: float | None = None
    """Of a quantised language model. It is judged by this, unless the caller demands otherwise."""
    wrong_parts: Sequence[str] = ()
    """What the NPU was seen to compute wrongly, whatever the outputs scored."""
    compiled_db: float | None = None
    """What it scored when it was compiled, if this is a later check."""
    ruinous_scales: Sequence[str] = ()
    """Those of the source. They make its answer wrong on any device."""
    doubts: Sequence[str] = ()
    """The checks that could not be made."""
    caveats: Sequence[str] = ()


def status(evidence: Evidence, demands: Demands) -> Verification:
    """Hold the evidence against the caller's demands, or else against the usual marks."""
    marks, doubts = _marks(evidence, demands), list(evidence.doubts)
    checks = [_check(name, evidence, marks, demands) for name in evidence.verdicts]
    caveats = [*evidence.ruinous_scales, *evidence.caveats]
    if demands.min_metric is not None and evidence.metric is None:
        usual = output_marks(evidence.quantised, Demands(demands.min_snr))
        shown = not missed(evidence.verdicts, usual, demands)
        (caveats if shown else doubts).append(
            "--min-metric was not checked, as that takes --metric"
        )

    def result(word: Status, reasons: Sequence[str]) -> Verification:
        snr_db = _snr_db(evidence, marks.overall)
        about = "; ".join(reasons) or None, evidence.host, evidence.inputs
        return Verification(word, *about, snr_db, checks, metric=evidence.metric, demands=demands)

    if evidence.failure:
        return result("failed", [f"it does not run: {evidence.failure}"])
    if evidence.unchecked:
        return result("not verified", [*evidence.ruinous_scales, evidence.unchecked])
    if faults := _faults(evidence, marks, demands):
        return result("failed", faults[:1])
    if doubts:
        return result("inconclusive", doubts)
    return result("verified", caveats)


def missed(
    verdicts: Mapping[str, Verdict | None], marks: Marks, demands: Demands
) -> dict[str, Verdict]:
    """Give the outputs that are below their marks."""
    compared = ((name, found) for name, found in verdicts.items() if found)
    return {name: found for name, found in compared if not _passes(found, marks, demands)}


def _passes(verdict: Verdict, marks: Marks, demands: Demands) -> bool:
    """A clean verdict with a low score has matched another fair run of the source."""
    return marks.met_by(verdict.score) or (verdict.outcome == "clean" and demands.min_snr is None)


def _marks(evidence: Evidence, demands: Demands) -> Marks:
    if evidence.divergence is not None and not demands:
        return Marks(BROKEN + 1)
    marks = output_marks(evidence.quantised, demands, evidence.compiled_db)
    is_unjudged = demands.min_snr is None and demands.min_metric is not None
    if is_unjudged and evidence.metric is None and evidence.compiled_db is not None:
        usual = output_marks(evidence.quantised, Demands())
        return marks._replace(overall=min(evidence.compiled_db - FAR_WORSE, usual.overall))
    return marks


def _faults(evidence: Evidence, marks: Marks, demands: Demands) -> list[str]:
    faults = [] if are_lowered(demands) else list(evidence.ruinous_scales)
    faults += (f"the NPU computes wrongly: {each}" for each in evidence.wrong_parts)
    if (evidence.divergence or 0) > USABLE_DIVERGENCE and not demands:
        faults.append(
            f"its next token has a KL of {evidence.divergence:.2g} from the source's, and may "
            f"have {USABLE_DIVERGENCE:g}. Quantising loses that much"
        )
    below = missed(evidence.verdicts, marks, demands)
    for name in sorted(below, key=lambda name: marks.margin(below[name].score)):
        found, cause = below[name].score, _cause(evidence, below[name])
        if found.agreement < marks.share(found) and found.overall > BROKEN:
            gives, needs = str(found), f"{100 * marks.share(found):g}%"
        elif found.overall >= marks.overall:
            gives = f"{found.slice:.1f} dB in one row, column or channel"
            needs = f"{marks.slice:g} dB in each"
        else:
            gives = str(Score(overall=found.overall))
            needs = f"{max(marks.overall, 0):.3g} dB"
        faults.append(f"output {name!r} gives {gives}, and needs {needs}. {cause}")
    least, metric = demands.min_metric, evidence.metric
    if least is not None and metric is not None and metric < least:
        faults.append(f"the metric is {metric:.6g} on the worst feed, and needs {least:g}")
    return faults


def _cause(evidence: Evidence, verdict: Verdict) -> str:
    if evidence.quantised == "artifact":
        cause = "Quantising loses that much"
    elif verdict.outcome == "wrong":
        return "Rounding does not explain that, so the NPU computes something wrongly"
    else:
        cause = "The NPU's rounding loses that much"
    if evidence.compiled_db is None:
        return cause
    return f"{cause} on these inputs, so compile it again with some of them"


def _snr_db(evidence: Evidence, least: float) -> float | None:
    scores = [verdict.score for verdict in evidence.verdicts.values() if verdict]
    if evidence.quantised == "artifact":
        figures = [score.snr_db for score in scores]
    else:  # the decibels of rows, and of labels that differ, leave out what does not match
        exact = (each for each in scores if each.agreement == 1 and each.metric != "rows")
        figures = [each.overall for each in exact]
        figures += (each.overall for each in scores if each.overall < least)
    return round(min(figures), 1) if figures else None


def _check(name: str, evidence: Evidence, marks: Marks, demands: Demands) -> OutputCheck:
    if (verdict := evidence.verdicts[name]) is None:
        return OutputCheck(name, "random", None, None)
    score, passed = verdict.score, _passes(verdict, marks, demands)
    if score.metric != "snr":
        share = marks.share(score) or None
        return OutputCheck(name, score.metric, round(score.agreement, 4), passed, share)
    mark = round(marks.overall, 1) if marks.overall > BROKEN + 1 else None
    part = None if score.overall == BROKEN else round(score.slice, 1)
    ample = CLEAN if evidence.quantised == "no" else GOOD
    is_low = score.overall < ample.overall or score.slice < USABLE.slice
    is_marginal = passed and is_low and not demands and evidence.divergence is None
    return OutputCheck(name, "snr", round(score.overall, 1), passed, mark, part, is_marginal)
