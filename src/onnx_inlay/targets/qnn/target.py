"""The `Target` protocol, with every ability, on the real plugin."""

import contextlib
import copy
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnxruntime as ort

from onnx_inlay.errors import InputError, TargetError
from onnx_inlay.formats.source import Skeleton, StrPath
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import (
    CONTEXT_PATH,
    WEIGHTS_FOLDER,
    Feed,
    literal_options,
    open_stock,
    quiet_options,
    run_feeds,
)
from onnx_inlay.targets.abilities import (
    DeviceTime,
    Estimate,
    Misfit,
    Objection,
    ProviderOptions,
    Timing,
    Workload,
)
from onnx_inlay.targets.protocol import Arithmetic, Group, Host
from onnx_inlay.targets.qnn import log_parser, plugin, provider_options
from onnx_inlay.targets.qnn.bad_regions import BAD_REGIONS
from onnx_inlay.targets.qnn.chip_table import Chip
from onnx_inlay.targets.qnn.chips import (
    KNOWN_CHIPS,
    ability,
    find_chip,
    find_chips,
    misfit,
    part_names,
)
from onnx_inlay.targets.qnn.kernel_errors import KERNEL_ERRORS
from onnx_inlay.targets.qnn.paths import here_spelt_for, plain_path, readable

if TYPE_CHECKING:
    from onnx_inlay.formats.schema import ModelProto

_VERBOSE, _ERROR = 0, 3
_TIMED_AS = {"SM8550": "QCS8550", "SM7325": "QCM6490"}
"""Latencies were published for the same design under its name for other markets."""


class Qnn:
    """A Qualcomm NPU.

    Args:
        soc: A chip's name or number, such as "SM8750", "8 Gen 3" or 69. Several, in a list
            or between commas, get one artifact.
        options: The plugin's provider options to build with.
    """

    name = "qnn"
    arithmetic = Arithmetic(
        "fp16",
        "float16",
        2**31 - 1,
        weight_bits=8,
        kernel_errors=KERNEL_ERRORS,
        bad_regions=BAD_REGIONS,
        multiplier_bits=11,
        fixed_ranges={("Sigmoid", 16): (0, 1 - 2**-16), ("Tanh", 16): (-1, 1 - 2**-15)},
    )
    highest_rank, fast_rank = 5, 4
    largest_context = 3 << 30  # a context must fit in about 3.5 GB, its own buffers included
    takes_attention = False
    reference_chip = "QCS9075"  # one of the few that Qualcomm's compiler has a model of time for

    def __init__(
        self, soc: str | int | Sequence[str | int], options: Mapping[str, object] | None = None
    ) -> None:
        self._chips = find_chips(soc)
        self._chip, self.soc = self._chips[0], self._chips[0].name
        self._peers: Sequence[Chip] = ()
        """Those that it stands in for. It takes only the nodes that they take too."""
        self.options = provider_options.checked(options or {})
        self._is_recorded = False
        for chip in self._chips:
            if (self._vtcm_mb(chip) or 0) > (chip.vtcm_mb or math.inf):
                raise InputError(
                    f"the option vtcm_mb is {self._vtcm_mb(chip)}, and {chip.name} has "
                    f"{chip.vtcm_mb} MB. Drop it, and each chip gets its own size."
                )

    @classmethod
    def recorded(cls, soc: str, options: Mapping[str, str]) -> Self:
        """Make the target that an artifact records. Its options were checked when it was built."""
        target = cls(soc)
        target.options = provider_options.with_defaults(options)
        target._is_recorded = True
        return target

    def __repr__(self) -> str:
        given = dict(sorted(self.options.items() - provider_options.DEFAULTS.items()))
        socs = ",".join(chip.name for chip in self._chips)
        return f"Qnn(soc={socs!r}" + (f", options={given})" if given else ")")

    @property
    def sdk_version(self) -> str:
        return str(plugin.package().build_and_package_info.qnn_version)

    @property
    def cache_key(self) -> str:
        chips = self._chips, self._peers
        return json.dumps([plugin.package().__version__, self.options, self.takes_attention, chips])

    @property
    def lacking_floats(self) -> list[str]:
        return [chip.name for chip in self._peers if not chip.has_fp16]

    def each_chip(self) -> list[Self]:
        return [self._only(chip) for chip in self._chips]

    def standing_in(self) -> Self:
        other = self._only(min(self._chips, key=lambda chip: (ability(chip), chip.vtcm_mb or 0)))
        other._peers = self._chips
        return other

    def part_names(self) -> dict[str, str]:
        return {name: chip.name for chip in self._chips for name in part_names(chip)}

    def load_options(self) -> dict[str, str]:
        options = {"backend_type": "htp", **self._for_loading()}
        options.pop(provider_options.OP_PACKAGES, None)
        return options

    def with_attention(self) -> Self:
        other = copy.copy(self)
        other.takes_attention = True
        return other

    def on_the_reference_chip(self) -> Self:
        return self._only(find_chip(self.reference_chip))

    def with_blocked_weights(self) -> Self:
        other = copy.copy(self)
        other.options = provider_options.with_defaults(
            {provider_options.BLOCKS: "1", **self.options}
        )
        return other

    def chat_times(self, step: Workload, chunk: Workload) -> tuple[DeviceTime, DeviceTime] | None:
        from onnx_inlay.targets.qnn.device_times import chat_times

        return chat_times(self.soc, step, chunk)

    def genai_provider(self) -> dict[str, dict[str, str]]:
        """It asks for no shared memory, with which genai would refuse a second turn."""
        settings = {"backend_type": "htp", "htp_performance_mode": "burst"}
        return {"QNN": settings | self._for_loading()}

    def on_a_device(self) -> bool:
        return plugin.on_a_device()

    def own_chip(self) -> str | None:
        chip = plugin.own_chip()
        return chip.name if chip else None

    def misfit(self, asked: ProviderOptions, uses_floats: bool | None) -> Misfit | None:
        # A device ignores `soc_model`, and the emulator plays whichever chip that names.
        played = asked.get(plugin.PROVIDER, {}).get("soc_model", "")
        is_played = played.isdecimal() and int(played) and not self.on_a_device()
        here = find_chip(played) if is_played else plugin.own_chip()
        if here is None:
            return None
        found = [misfit(chip, here, uses_floats, self._vtcm_mb(chip)) for chip in self._chips]
        return max(filter(None, found), key=lambda each: each.is_usable) if all(found) else None

    def start_failure(self, asked: ProviderOptions) -> str | None:
        from onnx_inlay.targets.qnn import trial_models

        options = ort.SessionOptions()
        self.attach(options, asked)
        groups, errors = _ask(trial_models.quantised_add(), options)
        return plain_message(errors[0]) if errors and not groups else None

    def computes_floats(self) -> bool:
        from onnx_inlay.targets.qnn import trial_models

        return self._takes(trial_models.float_add())

    def objection(self, refusal: str) -> Objection:
        return log_parser.objection(refusal)

    def check(self) -> Host:
        from onnx_inlay.targets.qnn import trial_models

        if len(self._chips) > 1:
            hosts = {each.check() for each in self.each_chip()}
            return "compile-only" if "compile-only" in hosts else hosts.pop()
        trial = trial_models.quantised_add()
        if not self._takes(trial):  # given a chip that it doesn't know, the plugin raises nothing
            raise TargetError(self._cannot_start("it refuses even a quantised Add"))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.build(Skeleton(trial, Path(folder)), built := Path(folder, "trial.onnx"))
            feed = {"x": np.zeros(trial_models.SHAPE, np.uint8)}
            if failure := self._failure_to_run(built, feed):
                # An option must not pass for a host that cannot run, where nothing is verified.
                plain = Qnn(self._chip.number)
                if self.options != plain.options and not plain._failure_to_run(built, feed):
                    raise TargetError(
                        f"the QNN plugin runs nothing as {self!r}: {failure}. Drop or correct "
                        "the options, as it runs without them."
                    )
                return "compile-only"
        return "npu" if self.on_a_device() else "emulator"

    def survey(self, piece: Skeleton) -> list[Group]:
        if len(self._chips) > 1:  # which the plugin takes only while it builds
            return self.standing_in().survey(piece)
        groups = self._survey(piece)
        unlike = {ability(chip): chip for chip in self._peers}
        for chip in (chip for kind, chip in unlike.items() if kind != ability(self._chip)):
            groups = _also_taken(groups, self._only(chip)._survey(piece), chip.name)
        return groups

    def _survey(self, piece: Skeleton) -> list[Group]:
        groups, errors = _ask(piece.model, self._building(piece.folder))
        if errors and not groups:
            raise TargetError(self._cannot_start(plain_message(errors[0])))
        return groups

    def build(self, piece: Skeleton, output: Path) -> list[Group]:
        trace = output.with_name("qnn_op_trace.json")
        tracing = {
            "enable_framework_op_trace": "1",
            "framework_op_trace_dir": _writable(trace.parent),
        }
        with self._saving(piece, output, os.curdir, **tracing) as options:
            open_stock(piece.model, options)
        if not trace.exists():  # the plugin took nothing
            return []
        fusions = log_parser.fusions_in_trace(json.loads(trace.read_bytes()))
        trace.unlink()
        return fusions

    def build_together(
        self,
        pieces: Sequence[Skeleton],
        outputs: Sequence[Path],
        feeds: Sequence[Sequence[Feed]],
        content: str,
    ) -> list[list[Feed]]:
        sessions = []
        for index, (piece, output) in enumerate(zip(pieces, outputs, strict=True)):
            # The plugin finds a shared graph by name, among all that the process has loaded.
            with self._saving(piece, output, here_spelt_for(f"{content} {index}")) as options:
                options.add_session_config_entry("ep.share_ep_contexts", "1")
                if index == len(pieces) - 1:
                    options.add_session_config_entry("ep.stop_share_ep_contexts", "1")
                sessions.append(open_stock(piece.model, options))
        return [run_feeds(session, own) for session, own in zip(sessions, feeds, strict=True)]

    def estimate(self, piece: Skeleton) -> Estimate:
        from onnx_inlay.targets.qnn.profiles import read_estimate

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            settings = {
                **self._for_building([find_chip(self.reference_chip)]),
                "profiling_level": "detailed",
                "profiling_file_path": _writable(profile := Path(folder, "profile.csv")),
                "enable_htp_prepare_only": "1",
            }
            with self._saving(piece, Path(folder, "piece.onnx"), os.curdir, **settings) as options:
                options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
                open_stock(piece.model, options)
            return read_estimate(profile)

    def device_time(self, work: Workload) -> DeviceTime | None:
        from onnx_inlay.targets.qnn.device_times import FITS

        fit = FITS.get(_TIMED_AS.get(self.soc, self.soc))
        return fit.time_for(work) if fit else None

    def adjust(self, artifact: "ModelProto", pieces: Sequence["ModelProto"]) -> str | None:
        from onnx_inlay.targets.qnn import workarounds

        return workarounds.adjust(artifact, pieces)

    def context_path(self, folder: Path) -> str:
        return readable(folder / "artifact.onnx", "Move the artifact to a folder")

    def loadable(self, artifact: bytes) -> bytes:
        if artifact.count(b"EPContext") < 2 or self.on_a_device():
            return artifact
        from onnx_inlay.targets.qnn import workarounds

        return workarounds.without_spill_fill(artifact)

    def read_profile(self, path: Path) -> list[Timing]:
        from onnx_inlay.targets.qnn.profiles import read_profile

        return read_profile(path)

    def open(self, model: Path) -> Any:
        options, written = quiet_options(), model.read_bytes()
        self.attach(options, {})
        if (changed := self.loadable(written)) is written:
            return open_stock(plain_path(model) or model, options)
        options.add_session_config_entry(CONTEXT_PATH, self.context_path(model.parent))
        options.add_session_config_entry(WEIGHTS_FOLDER, str(model.parent))
        return open_stock(changed, options)

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[Feed]:
        return run_feeds(self.open(model), feeds)

    def attach(self, options: Any, asked: ProviderOptions) -> None:
        given = asked.get(plugin.PROVIDER, {})
        if self._is_recorded:
            provider_options.require_libraries(self.options, given)
        own = self._for_loading()
        if not self.on_a_device():
            own = provider_options.emulated(own)
        elif len(self._chips) > 1 and (here := plugin.own_chip()):
            own["soc_model"] = str(here.number)
        plugin.add_provider(options, {**own, **given})

    def _only(self, chip: Chip) -> Self:
        other = copy.copy(self)
        other._chip, other._chips, other._peers, other.soc = chip, [chip], (), chip.name
        return other

    def _vtcm_mb(self, chip: Chip) -> int | None:
        return int(self.options.get("vtcm_mb", 0)) or chip.vtcm_mb

    def _for_building(self, chips: Sequence[Chip]) -> dict[str, str]:
        """Given no size, the plugin schedules for all of a chip's VTCM, but records 4 MB."""
        return {
            "soc_model": ",".join(str(chip.number) for chip in chips),
            "vtcm_mb": ",".join(str(self._vtcm_mb(chip) or 0) for chip in chips),
        }

    def _for_loading(self) -> dict[str, str]:
        return {"soc_model": str(self._chip.number), **provider_options.at_load(self.options)}

    def _building(self, folder: StrPath, **settings: str) -> Any:
        options = literal_options(folder)
        if self.takes_attention:
            settings["op_affinity"] = readable(
                Path(__file__).with_name("attention_on_htp.json"), "Install onnx-inlay in a folder"
            )
        # By default the plugin hands a graph's outer Q and DQ nodes back, which splits units.
        settings["offload_graph_io_quantization"] = "0"
        own = provider_options.at_build(self._for_loading() | self.options)
        plugin.add_provider(options, own | self._for_building(self._chips) | settings)
        return options

    @contextlib.contextmanager
    def _saving(
        self, piece: Skeleton, output: Path, spelling: str, /, **settings: str
    ) -> Iterator[Any]:
        """Yield options that save a context. `spelling` is a path to the current folder."""
        # A graph's name is a hash of how its weights' folder is spelt, and the plugin ignores
        # `ep.context_node_name_prefix`. The name must not depend on where the cache lies.
        options = self._building(spelling, **settings)
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry(CONTEXT_PATH, _writable(output))
        options.add_session_config_entry("ep.context_model_external_initializers_file_name", "cpu")
        with contextlib.chdir(piece.folder):
            yield options

    def _failure_to_run(self, model: Path, feed: Feed) -> str | None:
        try:
            self.run(model, [feed])
        except Exception as error:
            return plain_message(error)
        return None

    def _takes(self, model: bytes) -> bool:
        return any(group.refusal is None for group in self.survey(Skeleton(model, Path())))

    def _cannot_start(self, cause: str) -> str:
        return (
            f"the QNN plugin cannot start as {self!r}: {cause}. {KNOWN_CHIPS}. If yours is one, "
            "check the options, or run `pip install --force-reinstall onnxruntime-qnn`."
        )


def _also_taken(groups: Sequence[Group], others: Sequence[Group], soc: str) -> list[Group]:
    """Refuse each group with a node that another chip refuses."""
    refused = {node: each.refusal for each in others if each.refusal for node in each.nodes}
    found = []
    for group in groups:
        why = next((refused[node] for node in group.nodes if node in refused), None)
        found.append(replace(group, refusal=group.refusal or (why and f"on {soc}, {why}")))
    return found


def _writable(path: Path) -> str:
    return readable(path, "Set INLAY_CACHE_DIR and TMP to folders")


def _ask(model: bytes, options: Any) -> tuple[list[Group], list[str]]:
    """The groups that the plugin would build, and the errors that it logs."""
    options.add_session_config_entry("session.disable_model_compile", "1")
    options.log_severity_level = _VERBOSE
    messages: list[str] = []
    errors: list[str] = []

    def listen(severity: int, _category: str, _id: str, _place: str, message: str) -> None:
        if log_parser.is_relevant(message):
            messages.append(message)
        elif severity >= _ERROR:
            errors.append(message)

    ort.set_default_logger_callback(listen, _VERBOSE)
    failure = None
    try:
        open_stock(model, options)
    except Exception as error:  # "requires compilation", as soon as the plugin takes any node
        failure = plain_message(error)
    finally:
        ort.set_default_logger_callback(None)
        ort.set_default_logger_severity(_ERROR)
    groups = log_parser.groups_in_log(messages)
    if failure and not groups:
        raise RuntimeError(failure)
    return groups, errors
