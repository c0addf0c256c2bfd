"""What a report says of a language model. A pair is a figure, and the words that go on from it."""

from onnx_inlay.artifact.chat import Chat, Quality, Rate
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.report.phrases import plural, roughly

_LIMITS = "Nothing was measured, and the CPU's work is left out."


def quality(found: Quality) -> tuple[str, str]:
    return f"KL {found.kl:.2g}", (
        f" from the source, over {found.tokens:,} tokens, simulated with the NPU's rounding. The "
        f"top token is the same at {found.top1:.0%}. Perplexity is {found.perplexity:,.1f}, "
        f"against {found.source_perplexity:,.1f}."
    )


def speed(plan: Plan, chat: Chat) -> tuple[str, str]:
    limits = _LIMITS
    if chat.uncosted_ops:
        limits += f" It is less sure, with no cost for {chat.uncosted_ops:,} of the NPU's ops."
    writing, reading = chat.decode_tokens_per_s, chat.prompt_tokens_per_s
    if writing and reading:
        return f"about {roughly(writing.typical)} tokens a second", (
            f" on {plan.target.soc} while it writes ({_spread(writing)}), and "
            f"{roughly(reading.typical)} over a prompt, by Qualcomm's estimate. {limits}"
        )
    if chat.step_us is None:
        return "not estimated", ". One of its passes has no estimate."
    return f"{chat.step_us:,} us a token", (
        f" on the reference chip, by Qualcomm's estimate. A rate for {plan.target.soc} would take "
        f"published rates, and every layer on the NPU. {limits}"
    )


def layout(chat: Chat) -> str:
    return (
        f"The layers are in {plural(chat.pieces, 'piece')}, with attention on the "
        f"{chat.attention.upper()}. Prompts go in chunks of {chat.prompt_chunk:,} tokens, and the "
        "partitions are those of one chunk."
    )


def _spread(rate: Rate) -> str:
    return f"{roughly(rate.low)} to {roughly(rate.high)}"
