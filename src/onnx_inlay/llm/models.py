"""Write the models that genai runs in turn: the embedding, pieces of a few layers, and the head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.quantize.encodings import Encoding
from onnx_inlay.formats.elements import FLOAT, INT64, element_of
from onnx_inlay.formats.schema import NodeProto
from onnx_inlay.llm import plain_forms
from onnx_inlay.llm.attention import Attention, Form
from onnx_inlay.llm.counter import Counter
from onnx_inlay.llm.draft import CACHE, Draft, HalfDraft, RoundingDraft
from onnx_inlay.llm.fixed_point import FixedPointDraft
from onnx_inlay.llm.network import LAST_POSITION, LENGTH, PAST_KEY, PAST_VALUE, Network, Stage
from onnx_inlay.llm.plain_forms import ATTENTION
from onnx_inlay.llm.positions import POSITION, Positions

TOKENS = "tokens"
"""The free dimension of the embedding and the head, which serve a chunk and a step alike."""


class Quantisation(NamedTuple):
    encodings: Mapping[str, Encoding]
    """By role."""
    cache_scales: Mapping[str, Any]
    weights: Mapping[str, Path]
    """The files of each MatMul's, by its name."""


@dataclass(frozen=True)
class Design:
    """All that the models are written from."""

    network: Network
    padding: int
    """The id with which genai pads a prompt."""
    spells_attention: bool
    pinned: Mapping[str, str] = field(default_factory=dict)
    """For each of the user's nodes that `--cpu` names, the pattern."""
    width: int = 0
    """Of the value that passes between layers."""
    floats: frozenset[str] = frozenset()
    """The roles of floats."""
    quantisation: Quantisation | None = None

    @property
    def cache_type(self) -> int:
        return self.draft(Path()).stored_type(CACHE) if self.spells_attention else FLOAT

    def draft(self, folder: Path, *, simulates: bool = False) -> Draft:
        """Start a model for the NPU, or one with which the CPU `simulates` that."""
        if self.quantisation:
            encodings, _, weights = self.quantisation
            return FixedPointDraft(self.network, folder, self.pinned, encodings, weights)
        if simulates:
            return RoundingDraft(self.network, folder, self.floats)
        return HalfDraft(self.network, folder, self.pinned)


def hidden(layers: int) -> str:
    """Name the value that so many layers have worked on."""
    return f"hidden_{layers}"


def write_embedding(draft: Draft, design: Design) -> None:
    """Look the tokens up, and count them all. The head takes the padding off again."""
    stage, counter = design.network.embedding, Counter(draft, design.cache_type)
    ids = _ids(draft)
    value = embedded(draft, ids, narrows=design.quantisation is not None)
    if (factor := design.network.stream_factor) != 1:
        value = draft.host("Mul", value, np.float32(factor))
    stored = draft.store(value, stage.exit, on_host=True)
    position = counter.read()
    counter.write(draft.host("Add", position, draft.host("Shape", ids, start=1)))
    draft.output(stored, hidden(0), draft.stored_type(stage.exit), (1, TOKENS, design.width))
    draft.output(position, POSITION, INT64, (1,))


def embedded(draft: Draft, ids: str, *, narrows: bool = False) -> str:
    """Write the embedding's own nodes. One that `narrows` keeps its table in fp16."""
    stage = draft.network.embedding
    values = {stage.entry: ids}
    for node in stage.nodes:
        draft.origin, operands = plain_forms.origin(node), _operands(draft, node, values)
        if narrows and node.op_type == "Gather" and _fits_in_half(operands[0]):
            rows = draft.plain_node(
                "Gather", [operands[0].astype(np.float16), ids], 1, node.attribute, on_host=True
            )
            results = [draft.host("Cast", *rows, to=FLOAT)]
        else:
            described = len(node.output), node.attribute, node.domain
            results = draft.plain_node(node.op_type, operands, *described, on_host=True)
        values.update(zip(node.output, results, strict=True))
    draft.origin = ""
    return values[stage.exit]


def write_layers(
    draft: Draft, design: Design, layers: range, tokens: int, form: Form, context: int = 0
) -> None:
    """Write a piece for so many tokens. Only calibration gives a `context` of its own."""
    decoder, stages = design.network.decoder, [design.network.layers[each] for each in layers]
    batch, heads, _, size = decoder.cache_shape
    positions = Positions(draft, tokens, (batch, heads, context or decoder.context, size))
    scales = design.quantisation.cache_scales if design.quantisation else {}
    attention = Attention(draft, positions, form, scales) if design.spells_attention else positions
    entry, last, shape = stages[0].entry, stages[-1].exit, (1, tokens, design.width)
    value = draft.load(draft.input(hidden(layers.start), draft.stored_type(entry), shape), entry)
    for stage in stages:
        value = _write_stage(draft, stage, value, attention)
    if not context:
        draft.output(draft.store(value, last), hidden(layers.stop), draft.stored_type(last), shape)


def write_head(draft: Draft, design: Design) -> None:
    """Score only the last token before the padding, and correct the count to end with it."""
    host, counter = draft.host, Counter(draft, design.cache_type)
    ids = host("Cast", _ids(draft), to=INT64)
    is_token = host("Cast", host("Not", host("Equal", ids, np.array(design.padding))), to=INT64)
    count = host("Squeeze", host("Shape", ids, start=1))
    places = host("Mul", is_token, host("Range", np.array(0), count, np.array(1)))
    last = host("ReduceMax", places, np.array([1]), keepdims=0)
    before = draft.input(POSITION, INT64, (1,))
    counter.write(host("Add", host("Add", before, last), np.array(1)))
    _write_scores(draft, design, host("Gather", _last_hidden(draft, design), last, axis=1), 1)


def write_wide_head(draft: Draft, design: Design) -> None:
    """Score every token, to judge by."""
    _write_scores(draft, design, _last_hidden(draft, design), TOKENS)


def _write_scores(draft: Draft, design: Design, stored: str, tokens: int | str) -> None:
    stage, decoder = design.network.head, design.network.decoder
    value = _write_stage(draft, stage, draft.load(stored, stage.entry), None)
    logits = draft.load(draft.store(value, stage.exit), stage.exit, on_host=True)
    draft.output(logits, decoder.outputs["logits"], FLOAT, (1, tokens, decoder.vocabulary))
    draft.roles[decoder.outputs["logits"]] = draft.roles.pop(logits, stage.exit)


def _last_hidden(draft: Draft, design: Design) -> str:
    element, shape = draft.stored_type(design.network.head.entry), (1, TOKENS, design.width)
    return draft.input(hidden(len(design.network.layers)), element, shape)


def _ids(draft: Draft) -> str:
    network = draft.network
    return draft.input(network.embedding.entry, element_of(network.ids_type.name), (1, TOKENS))


def _write_stage(
    draft: Draft, stage: Stage, value: str, attention: Attention | Positions | None
) -> str:
    values = {stage.entry: value}
    for node in stage.nodes:
        draft.origin = plain_forms.origin(node)
        if node.op_type == ATTENTION and isinstance(attention, Attention):
            given = [values[name] for name in node.input[:PAST_KEY] if name]
            results: Sequence[str] = [attention.write(node, given)]
        elif node.op_type == ATTENTION and isinstance(attention, Positions):
            results = [_attention_as_it_is(draft, node, values, attention)]
        elif draft.network.is_product(node):
            results = [draft.product(values[node.input[0]], node)]
        else:
            operands = _operands(draft, node, values)
            results = draft.node(node.op_type, operands, node.output, node.attribute, node.domain)
        values.update(zip(node.output, results, strict=False))
    draft.origin = ""
    return values[stage.exit]


def _attention_as_it_is(
    draft: Draft, node: NodeProto, values: Mapping[str, str], positions: Positions
) -> str:
    """Write it for the CPU's own kernel, which keeps a cache of floats."""
    known: dict[str, Any] = {node.input[LAST_POSITION]: positions.last}
    known[node.input[LENGTH]] = np.int32(positions.context)
    caches = node.input[PAST_KEY], node.input[PAST_VALUE]
    known |= {name: draft.input(name, FLOAT, positions.cache_shape) for name in caches}
    operands = _operands(draft, node, {**values, **known})
    described = 3, node.attribute, node.domain
    result, *presents = draft.plain_node(ATTENTION, operands, *described, on_host=True)
    for name, present in zip(caches, presents, strict=True):
        draft.output(present, draft.network.decoder.caches[name], FLOAT, positions.cache_shape)
    return draft.result(result, node.output[0])


def _operands(draft: Draft, node: NodeProto, values: Mapping[str, Any]) -> list[Any]:
    known = {"": "", **values}
    return [
        known[name] if name in known else draft.network.operand(node, slot)
        for slot, name in enumerate(node.input)
    ]


def _fits_in_half(table: Any) -> bool:
    is_float = isinstance(table, np.ndarray) and table.dtype == np.float32
    return is_float and bool(max(table.max(), -table.min()) < np.finfo(np.float16).max)
