"""From a chat model's name to text that stock onnxruntime-genai generates on the NPU.

pip install ".[qnn]" onnxruntime-genai torch transformers onnx-ir
python -m examples.chat out/chat "What is the capital of France?"
"""

import json
import platform
import subprocess
import sys
from pathlib import Path

import onnxruntime_genai as genai
import onnxruntime_qnn as qnn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def build(source, compiled):
    settings = "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"
    downloads = source.with_name("downloads")
    run("onnxruntime_genai.models.builder", "-m", MODEL, "-o", source, "-c", downloads, *settings)
    flags = "--soc", "X Elite", "--context", CONTEXT, "--attention", "npu", "--timeout", 3600
    run("onnx_inlay", "compile", source, "-o", compiled, *flags)


def answer(folder, question, most_tokens=12):
    config = genai.Config(str(folder))
    if folder.name == "compiled" and platform.machine().lower() not in ("arm64", "aarch64"):
        # The emulator has no memory to share.
        config.set_provider_option("QNN", "enable_htp_shared_memory_allocator", "0")
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": question}])
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=CONTEXT, do_sample=False)
    generator, tokens = genai.Generator(model, parameters), []
    generator.append_tokens(tokenizer.encode(prompt))
    while len(tokens) < most_tokens and not generator.is_done():
        generator.generate_next_token()
        tokens.append(generator.get_next_tokens()[0])
    return tokenizer.decode(tokens)


def main(folder, question="What is the capital of France?"):
    source, compiled = Path(folder, "source"), Path(folder, "compiled")
    if not (compiled / "genai_config.json").exists():
        build(source, compiled)
    genai.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
    print("CPU:", answer(source, question))
    print("NPU:", answer(compiled, question))


if __name__ == "__main__":
    main(*sys.argv[1:] or ["out/chat"])
