"""The part of a plan that only a genai folder has."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rate:
    """Tokens a second."""

    low: float
    typical: float
    high: float


@dataclass(frozen=True, slots=True)
class Quality:
    """A text through the compiled models, against the source."""

    tokens: int
    kl: float
    """The mean divergence of its next token's distribution from the source's, in nats."""
    top1: float
    """The share of the tokens after which both would choose the same."""
    perplexity: float
    source_perplexity: float


@dataclass(frozen=True, slots=True)
class Chat:
    context: int
    prompt_chunk: int
    attention: str
    """Where it runs: "npu" or "cpu"."""
    pieces: int
    """Of layers. The embedding and the head are apart."""
    step_us: int | None = None
    """The reference chip's estimate for one token, and below for a prompt's last chunk."""
    prompt_us: int | None = None
    uncosted_ops: int = 0
    decode_tokens_per_s: Rate | None = None
    """Estimated for the chip that was asked for. None where no rates are published."""
    prompt_tokens_per_s: Rate | None = None
    quality: Quality | None = None
