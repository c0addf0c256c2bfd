"""`inlay verify` for a compiled folder: have two turns with its files, on this machine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onnx_inlay.artifact.plan import Verification
from onnx_inlay.artifact.stored import Stored
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.execution.devices import Devices, Progress
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Checks
from onnx_inlay.errors import ArtifactError, ModelError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.llm import conversation, layout, tokens
from onnx_inlay.llm.config import is_genai_folder, read_decoder
from onnx_inlay.llm.conversation import Model, Pass
from onnx_inlay.llm.judge import Judge
from onnx_inlay.llm.network import read_network
from onnx_inlay.llm.quality import Scores
from onnx_inlay.llm.texts import read_texts
from onnx_inlay.ort.errors import plain_message

_MORE_STEPS = 24
"""The head scores one token in a pass, and a mean over fewer would say little."""


def verify_folder(
    files: Sequence[Stored],
    source: Path,
    texts: Sequence[Path],
    checks: Checks,
    devices: Devices,
    progress: Progress,
) -> Verification:
    """Hold the compiled folder's `files` to its compile's marks, unless `checks` has others."""
    first, plan = files[0].path, files[0].plan
    if not is_genai_folder(source):
        raise ModelError(f"{source} is no genai folder. Give the one that was compiled.")
    if plan.chat is None:
        raise ArtifactError(
            f"{first} is not from a genai folder, or is from an earlier release. Compile it again."
        )
    if (host := devices.npu.host()) == "compile-only":
        raise VerificationError("this host can compile for the NPU, but not run. Use a device.")
    decoder = read_decoder(source, plan.chat.context, plan.chat.prompt_chunk)
    network, padding = read_network(decoder), tokens.padding_id(decoder)
    wanted = {file.beside(first): file.label for file in layout.files(network)}
    if wanted.keys() != {each.path for each in files}:
        raise ArtifactError(f"{first.parent} has other layers than {source}. Give its own source.")
    real = {}
    for each in files:
        each.manifest.check_side_files(each.source, devices.store.fingerprint)
        real[wanted[each.path]] = Model(each.path, "npu" if each.manifest.contexts else "cpu")
    checks = checks.after(plan.verification.demands) if plan.verification else checks
    judge = Judge(decoder, read_texts(decoder, texts, padding), checks, devices, progress)
    passes = conversation.two_turns(decoder, len(judge.ids))
    later = range(passes[-1].places.stop, len(judge.ids))[:_MORE_STEPS]
    passes += (Pass(place, 1, 1) for place in later)
    try:
        chains = [layout.chain(network, real, each.tokens) for each in passes]
        counting = partial(progress, "having two turns with the compiled models")
        heard = conversation.converse(
            decoder, passes, chains, judge.ids, padding, devices, counting
        )
    except ChildError as error:
        return status(Evidence(host, failure=plain_message(error)), checks.demands)
    places = [passes[index].places[-1] for index in heard.logits]
    scores = Scores(places, np.stack([*heard.logits.values()]))
    is_quantised = plan.precision is not None and plan.precision.chosen != FLOAT
    evidence = judge.evidence(scores, is_quantised=is_quantised)
    return status(replace(evidence, host=host), checks.demands)
