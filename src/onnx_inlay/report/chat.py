"""What a plan says about a language model, in sentences."""

from onnx_inlay.artifact.chat import Chat, Rate
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.tradeoffs import Precision
from onnx_inlay.report.phrases import plural


def sentences(plan: Plan) -> list[str]:
    if (chat := plan.chat) is None:
        return []
    said = [
        f"The context holds {chat.context:,} tokens, and prompts go in chunks of "
        f"{chat.prompt_chunk:,}. The layers are in {plural(chat.pieces, 'piece')}, with attention "
        f"on the {chat.attention.upper()}."
    ]
    if plan.precision:
        said.append(_choice(plan.precision))
    if found := chat.quality:
        said.append(
            f"Over {found.tokens:,} tokens with the NPU's rounding, the next token has a KL of "
            f"{found.kl:.2g} from the source's, and the top one is the same at {found.top1:.0%}. "
            f"Perplexity is {found.perplexity:,.1f}, against {found.source_perplexity:,.1f}."
        )
    return said + _speed(plan, chat)


def _choice(found: Precision) -> str:
    chosen = f"Quantised to {found.chosen}" if found.chosen.startswith("w") else "Kept in floats"
    if found.asked != "auto":
        return f"{chosen}."
    others = "".join(f" {each.name} has a KL of {each.kl:.2g}." for each in found.trials[:-1])
    how = "the fastest that meets" if found.meets_demand else "the most accurate, short of"
    return f"{chosen}: {how} {found.demand}.{others}"


def _speed(plan: Plan, chat: Chat) -> list[str]:
    if not (plan.speed and chat.step_us):
        return []
    figures = (
        f"Qualcomm's figures for {plan.speed.reference_chip}: {chat.step_us:,} us for a step and "
        f"{chat.prompt_us:,} us for a chunk. Nothing was measured, and the CPU's work is left out."
    )
    if chat.uncosted_ops:
        figures += f" The estimate has no cost for {plural(chat.uncosted_ops, 'op')}."
    if not (chat.decode_tokens_per_s and chat.prompt_tokens_per_s):
        return [f"Tokens a second on {plan.target.soc} cannot be estimated from {figures}"]
    return [
        f"Estimated tokens a second on {plan.target.soc}: {_rate(chat.decode_tokens_per_s)} while "
        f"it writes, and {_rate(chat.prompt_tokens_per_s)} over a prompt. That is from {figures}"
    ]


def _rate(found: Rate) -> str:
    low, typical, high = (
        f"{each:,.0f}" if each >= 10 else f"{each:.2g}"
        for each in (found.low, found.typical, found.high)
    )
    return f"about {typical} ({low} to {high})"
