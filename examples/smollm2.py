"""Compile all 30 layers of SmolLM2-135M for the NPU, and compare its next tokens with the CPU's.

pip install ".[qnn]" huggingface-hub safetensors "tokenizers>=1"
python -m examples.smollm2 out/smollm2
"""

import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnxruntime as ort

import onnx_inlay as inlay
from examples.smollm2_model import feed_for, tokenizer, write_model

PROMPTS = [
    "The capital of France is",
    "One, two, three, four,",
    "Once upon a",
    "The opposite of hot is",
]
TARGET = inlay.Qnn("SM8750")


def stock_plugin(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    TARGET.attach(options, {})
    try:
        ort.InferenceSession(model, options, enable_fallback=False)
    except Exception as error:
        return f"fails: {error}"
    return "compiles"


def next_token(session, feed):
    return tokenizer().decode([int(session.run(None, feed)[0].argmax())])


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    feeds = [feed_for(prompt) for prompt in PROMPTS]
    write_model(source := folder / "smollm2.onnx", feeds)

    # In a process of its own, because the plugin can take one down with it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        attempt = pool.submit(stock_plugin, source)
        print("The stock plugin", "crashes" if attempt.exception() else attempt.result())

    artifact = folder / "compiled" / source.name
    plan = inlay.compile(source, artifact, TARGET, inputs=feeds[0], progress=show_step)
    fusions = Counter(f"{fusion.kind} {fusion.status}" for fusion in plan.fusions)
    print(f"onnx-inlay makes {len(plan.npu_partitions)} NPU partitions, with {dict(fusions)}")
    print(f"{len(plan.repairs)} repairs; the logits are at {plan.verification.snr_db} dB")

    sessions = inlay.InferenceSession(artifact), ort.InferenceSession(source)
    agree = True
    for prompt, feed in zip(PROMPTS, feeds, strict=True):
        on_npu, on_cpu = (next_token(session, feed) for session in sessions)
        print(f"{prompt!r:<30} NPU: {on_npu!r:<10} CPU: {on_cpu!r}")
        agree &= on_npu == on_cpu
    return 0 if agree else 1


def show_step(step, done, _total):
    if not done:
        print(f"  {step}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "out/smollm2")))
