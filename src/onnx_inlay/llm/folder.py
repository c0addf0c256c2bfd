"""Compile a genai folder.

    read -> choose a precision -> lay out -> place each file -> package -> examine -> accept

Each file goes through the compiler's own pipeline. Only one of them is in memory at a time.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact.overwriting import check_variants
from onnx_inlay.artifact.plan import Plan, Verification
from onnx_inlay.compiler import forecast
from onnx_inlay.compiler.accept import accept, blaming, require
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.emit.assembly import store_plan
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.packaging import package, save_graphs
from onnx_inlay.compiler.pipeline import Destination
from onnx_inlay.compiler.placing import Variant
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Request
from onnx_inlay.errors import ModelError, TargetError
from onnx_inlay.isolation import ChildError
from onnx_inlay.llm import layout, precisions, summary
from onnx_inlay.llm.compiled_config import write_config
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.conversation import Model
from onnx_inlay.llm.designing import first_design
from onnx_inlay.llm.examining import Examined, examine, wrong_layers
from onnx_inlay.llm.judge import Judge
from onnx_inlay.llm.layout import File
from onnx_inlay.llm.placing import Placer
from onnx_inlay.llm.precisions import Candidate
from onnx_inlay.llm.texts import read_texts
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.targets.abilities import ServesChat

_STAND_INS = "the emulator cannot load shared weights, so the same models without them stood in"


class Folder(NamedTuple):
    """A source folder, and the caller's say in what is made of it."""

    decoder: Decoder
    attention: str | None
    texts: Sequence[Path]


class _Chosen(NamedTuple):
    tried: list[Candidate]
    placer: Placer
    files: list[File]
    notes: list[str]


def plan_folder(folder: Folder, request: Request, devices: Devices, progress: Progress) -> Plan:
    """Give the plan for a chunk of a prompt. Nothing is built."""
    with _chosen(folder, request, devices, progress) as chosen:
        passes = _plans(chosen, {file: chosen.placer.placed(file) for file in chosen.files})
        best = chosen.tried[-1]
        quality = best.judge.quality(best.simulation.whole) if request.checks.verify else None
        return summary.completed(passes, {}, quality=quality)["prompt"]


def compile_folder(
    folder: Folder, request: Request, to: Destination, devices: Devices, progress: Progress
) -> Plan:
    """Write every model and the config, or raise if they miss their marks."""
    if not isinstance(target := devices.npu.target, ServesChat):
        raise TargetError(f"the {target.name} target takes no genai folder. Give its model.")
    assert request.packaging is not None
    with _chosen(folder, request, devices, progress) as chosen:
        paths = {file: file.beside(to.staged) for file in chosen.files}
        graphs = [file.beside(to.graph) for file in paths] if to.graph else []
        check_variants([file.beside(to.output) for file in paths], graphs)

        variants, examined = _built(chosen, paths)
        passes = _plans(chosen, variants)
        found = _accepted(variants, paths, examined, request, devices, progress)
        passes = summary.completed(passes, paths, found, examined.quality)
        with blaming(passes["prompt"]):
            request.checks.require_share(passes["prompt"])
            require(found, request, str(folder.decoder.folder))

        if request.packaging.share_weights:
            shared = replace(request.packaging, sharing=[file.layers.stop for file in paths])
            package([*variants.values()], [*paths.values()], shared, devices, progress)
        save_graphs([*variants.values()], graphs)
    for file, path in paths.items():
        store_plan(path, passes.get(file.kind, passes["prompt"]))
    write_config(folder.decoder, paths, target.genai_provider(), chosen.tried[-1].design.padding)
    return passes["prompt"]


@contextlib.contextmanager
def _chosen(
    folder: Folder, request: Request, devices: Devices, progress: Progress
) -> Iterator[_Chosen]:
    """Decide all that takes no build. A quantised model that must fail, fails here."""
    design, notes = first_design(folder.decoder, folder.attention, request.policy.pins)
    texts = read_texts(folder.decoder, folder.texts, design.padding)
    judge = Judge(folder.decoder, texts, request.checks, devices, progress)
    devices.npu.refuse_another_chip()
    if request.builds:
        network = design.network
        in_blocks = request.policy.quantize in precisions.IN_BLOCKS
        weights = sum(map(network.weight_count, network.stages))
        forecast.announce_decoder(weights, rounds_in_blocks=in_blocks)
    with devices.store.scratch() as scratch:
        try:
            tried = precisions.candidates(design, request, judge, scratch)
            best = tried[-1]
            simulated = best.simulated if request.checks.verify else None
        except ChildError as error:
            raise ModelError(
                f"{folder.decoder.model} does not run on the CPU: {plain_message(error)}. "
                "Build it with genai's model builder, with `-e cpu`."
            ) from None
        if request.builds and simulated and best.name != FLOAT and not best.passes:
            require(status(simulated, request.checks.demands), request, str(folder.decoder.folder))
        placer = Placer(best, request)
        forms = placer.fastest_form("prompt"), placer.fastest_form("step")
        yield _Chosen(tried, placer, layout.files(design.network, *forms), notes + texts.notes)


def _built(chosen: _Chosen, paths: Mapping[File, Path]) -> tuple[dict[File, Variant], Examined]:
    """Package the files and examine them. Only if that shows a fault is each one searched."""
    placer, best = chosen.placer, chosen.tried[-1]
    devices, progress, request = best.simulation.devices, best.simulation.progress, placer.request
    assert request.packaging is not None
    unshared = replace(request.packaging, share_weights=False)

    def packaged(*, searches: bool) -> dict[File, Variant]:
        variants: dict[File, Variant] = {}
        for file in paths:
            progress("building", len(variants), len(paths))
            variants[file] = placer.placed(file, searches=searches)
        package([*variants.values()], [*paths.values()], unshared, devices, progress)
        return variants

    def attempt(*, searches: bool) -> tuple[dict[File, Variant], Examined]:
        variants = packaged(searches=searches)
        real = {
            file.label: Model(paths[file], "npu" if each.plan.npu_partitions else "cpu")
            for file, each in variants.items()
        }
        return variants, examine(best, variants, real, was_searched=searches)

    if not request.checks.verify:
        return packaged(searches=False), Examined(Evidence(unchecked="--no-verify"))
    if (host := devices.npu.host()) == "compile-only":
        unchecked = "this host can compile for the NPU, but not run the result"
        simulated = best.judge.quality(best.simulation.whole)
        return packaged(searches=False), Examined(Evidence(host, unchecked=unchecked), simulated)
    if best.passes and not any(wrong_layers(placer, chosen.files)):
        variants, examined = attempt(searches=False)
        if not (examined.evidence.wrong_parts or examined.evidence.failure):
            return variants, examined
    return attempt(searches=True)


def _accepted(
    variants: Mapping[File, Variant],
    paths: Mapping[File, Path],
    examined: Examined,
    request: Request,
    devices: Devices,
    progress: Progress,
) -> Verification:
    """Each file must load, and is held to what was found of them all."""
    findings, results = examined.evidence, []
    if request.packaging and request.packaging.share_weights:
        findings = replace(findings, caveats=[*findings.caveats, _STAND_INS])
    for file, variant in variants.items():
        exam = replace(variant.exam, checks=request.checks, findings=findings, end=None)
        results.append(accept(paths[file], exam, devices, progress))
    found = next((each for each in results if each.status == "failed"), results[0])
    effort = None if findings.unchecked else request.checks.effort
    return replace(found, decoding=examined.decoding, effort=effort)


def _plans(chosen: _Chosen, variants: Mapping[File, Variant]) -> dict[str, Plan]:
    best, request = chosen.tried[-1], chosen.placer.request
    asked = request.policy.quantize
    precision = precisions.report(chosen.tried, asked, request.checks) if asked else None
    plans = {file: variant.plan for file, variant in variants.items()}
    target = best.simulation.devices.npu.target
    return summary.plans_by_pass(best.design, plans, target, precision, chosen.notes)
