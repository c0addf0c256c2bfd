"""Gather the evidence on a decoder's packaged files, with as little emulation as will do."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.artifact.chat import Quality
from onnx_inlay.artifact.plan import Decoding
from onnx_inlay.compiler.compare import marks, metrics
from onnx_inlay.compiler.compare.status import Evidence
from onnx_inlay.compiler.execution.emulation import WEIGHTS_PER_SECOND, affordable_passes, seconds
from onnx_inlay.compiler.placing import Variant
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.formats.source import Source
from onnx_inlay.isolation import ChildError
from onnx_inlay.llm import conversation, layout, models, quality
from onnx_inlay.llm.conversation import Model, Pass
from onnx_inlay.llm.layout import File
from onnx_inlay.llm.placing import Placer
from onnx_inlay.llm.precisions import Candidate
from onnx_inlay.llm.quality import Scores
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

_log = logging.getLogger(__name__)
_CONVERSING = "having two turns with the compiled models"


class Examined(NamedTuple):
    evidence: Evidence
    quality: Quality | None = None
    decoding: Decoding | None = None


def wrong_layers(placer: Placer, files: Sequence[File]) -> Iterator[str]:
    """Run one layer of each kind alone, for a chunk and for a step, against its simulation."""
    candidate = placer.candidate
    network, simulation = candidate.design.network, candidate.simulation
    kinds = {network.kind(layer): index for index, layer in reversed([*enumerate(network.layers)])}
    for file in {file.kind: file for file in files if file.layers}.values():
        for index in sorted(kinds.values()):
            alone = file._replace(layers=range(index, index + 1))
            feed, skeleton = (
                placer.feed(alone),
                Source.from_file(simulation.model(alone)).skeleton(),
            )
            actual = placer.placed(alone).evaluation.run([feed])
            if isinstance(actual, ChildError):
                yield f"layer {index} does not run for a {file.kind}: {plain_message(actual)}"
                continue
            (expected,) = simulation.devices.cpu.run(skeleton, [feed], prepack=True)
            snr_db = min(_layer_scores(candidate, index, feed, expected, actual[0]))
            _log.info("layer %d gives %.1f dB for a %s", index, snr_db, file.kind)
            if snr_db < marks.COARSE.overall:
                yield (
                    f"layer {index} gives {metrics.Score(overall=snr_db)} for a {file.kind}, "
                    "against its simulation"
                )


def examine(
    candidate: Candidate,
    variants: Mapping[File, Variant],
    real: Mapping[str, Model],
    *,
    was_searched: bool,
) -> Examined:
    """Have two turns with the `real` files. If a search changed them, nothing stands in."""
    judge, simulation, is_quantised = candidate.judge, candidate.simulation, candidate.name != FLOAT
    passes = conversation.two_turns(judge.decoder, len(judge.ids))
    host, caveats = simulation.devices.npu.host(), []
    simulated = [] if was_searched or host == "npu" else _too_slow(candidate, variants, passes)
    try:
        heard = simulation.scores(passes, real, _CONVERSING, simulated)
    except ChildError as error:
        return Examined(Evidence(host, failure=plain_message(error)))
    if simulated:
        caveats.append(
            f"the emulator ran one layer of each kind, and {len(passes) - len(simulated)} of the "
            f"{len(passes)} passes of two turns. The rest was simulated, which --effort thorough "
            "would run"
        )
    passes = [each for each in passes if each not in simulated]

    runs = [heard] if was_searched and not is_quantised else [simulation.whole, heard]
    evidence = judge.evidence(*runs, is_quantised=is_quantised)
    faults = []
    if is_quantised:  # that may lose much, and would hide a fault of the NPU's
        faults = list(_unlike_the_simulation(candidate, heard, passes))
    agreeing = int((judge.expected[heard.places].argmax(-1) == heard.logits.argmax(-1)).sum())
    lowest = min(map(partial(quality.snr_db, judge.expected), _by_pass(heard, passes)))
    if not (is_quantised or was_searched or marks.USABLE.overall <= lowest):
        faults.append(f"one pass gives {metrics.Score(overall=lowest)}")
    return Examined(
        replace(evidence, host=host, wrong_parts=faults, caveats=caveats),
        judge.quality(runs[0]),
        Decoding(len(heard.places), agreeing, round(lowest, 1)),
    )


def _unlike_the_simulation(
    candidate: Candidate, heard: Scores, passes: Sequence[Pass]
) -> Iterator[str]:
    """Decibels show a fault where every token is about as likely, and the divergence elsewhere."""
    simulated = candidate.simulation.whole.logits
    is_step = np.repeat([each.tokens == 1 for each in passes], [each.length for each in passes])
    for kind, chosen in (("steps", is_step), ("prompts", ~is_step)):
        if not chosen.any():
            continue
        some = Scores(np.compress(chosen, heard.places).tolist(), heard.logits[chosen])
        snr_db = quality.snr_db(simulated, some)
        kl = quality.quality(candidate.judge.ids, simulated, some).kl
        _log.info("against their simulation, the %s give %.1f dB and a KL of %g", kind, snr_db, kl)
        if snr_db < marks.USABLE_IF_QUANTISED or kl > marks.GOOD_DIVERGENCE:
            found = f"{metrics.Score(overall=snr_db)} and a KL of {kl:.2g}"
            yield f"the {kind} give {found} against their simulation"


def _too_slow(
    candidate: Candidate, variants: Mapping[File, Variant], passes: Sequence[Pass]
) -> list[Pass]:
    """Choose the passes that the emulator has no time for."""
    network = candidate.design.network
    reading = sum(map(network.weight_count, network.stages)) / WEIGHTS_PER_SECOND

    def cost(each: Pass) -> float:
        own = layout.in_a_pass(list(variants), "prompt" if each.tokens > 1 else "step")
        cuts = (variants[file].evaluation.cut for file in own)
        return reading + sum(seconds(cut.prepared.graph, cut.on_npu) for cut in cuts)

    # The last step reads all that was cached, and a first token takes the largest values.
    first, *others = passes
    last, *others = sorted(others, key=lambda each: (each.tokens, -each.start))
    ranked = [last, first, *others]
    return ranked[affordable_passes(candidate.judge.checks.effort, [*map(cost, ranked)]) :]


def _by_pass(scores: Scores, passes: Sequence[Pass]) -> Iterator[Scores]:
    ends = np.cumsum([each.length for each in passes])
    for each, logits in zip(passes, np.split(scores.logits, ends[:-1]), strict=True):
        yield Scores(list(each.places), logits)


def _layer_scores(
    candidate: Candidate, index: int, feed: Feed, expected: Feed, actual: Feed
) -> Iterator[float]:
    """Score what the layer adds to the stream and to its cache, which the old values would hide."""
    design, decoder = candidate.design, candidate.judge.decoder
    layer, (entry, last) = design.network.layers[index], map(models.hidden, (index, index + 1))
    before, wanted, found = feed[entry], expected[last], _forgiven(expected[last], actual[last])
    if design.quantisation:
        old, new = (design.quantisation.encodings[name] for name in (layer.entry, layer.exit))
        before = (before.astype(float) - old.zero_point) * old.scale / new.scale + new.zero_point
    yield metrics.overall(wanted - before, found - before, metrics.NO_SCALE)
    for past in feed.keys() & decoder.caches.keys():
        wanted, found = expected[decoder.caches[past]], actual[decoder.caches[past]]
        written = (wanted != feed[past]) | (found != feed[past])
        middle = wanted[written].mean(dtype=float)
        pair = wanted[written] - middle, _forgiven(wanted, found)[written] - middle
        yield metrics.overall(*pair, metrics.NO_SCALE)


def _forgiven(expected: Any, actual: Any) -> Any:
    """Integers may be one step apart, as any two roundings may."""
    if expected.dtype.kind == "f":
        return actual.astype(float)
    error = actual.astype(float) - expected
    return expected + error - np.sign(error)
