"""From a chat model's name to a conversation that stock onnxruntime-genai has on the NPU.

pip install ".[qnn]" onnxruntime-genai torch transformers onnx-ir
python -m examples.chat out/chat "What is the capital of France?" "And of Italy?"

With no questions, it asks for them. The emulator takes several seconds for each token.
"""

import json
import subprocess
import sys
from pathlib import Path

import onnxruntime_genai as genai
import onnxruntime_qnn as qnn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, LONGEST_ANSWER = 256, 24


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def build(source, compiled):
    settings = "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"
    downloads = source.with_name("downloads")
    run("onnxruntime_genai.models.builder", "-m", MODEL, "-o", source, "-c", downloads, *settings)
    flags = "--soc", "X Elite", "--quantize", "w8a16", "--context", CONTEXT
    run("onnx_inlay", "compile", source, "-o", compiled, *flags)


def answers(folder, questions):
    """Yield each answer. The generator keeps its cache, so a turn reads only what is new."""
    model = genai.Model(str(folder))
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False)
    generator, messages, heard = genai.Generator(model, parameters), [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        text = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        generator.append_tokens(tokenizer.encode(text.removeprefix(heard)))
        start = len(generator.get_sequence(0))
        for _ in range(LONGEST_ANSWER):
            generator.generate_next_token()
            if generator.is_done():
                break
        answer = tokenizer.decode(generator.get_sequence(0)[start:])
        messages.append({"role": "assistant", "content": answer})
        heard = text + answer
        yield answer


def main(folder="out/chat", *questions):
    source, compiled = Path(folder, "source"), Path(folder, "compiled")
    if not (compiled / "genai_config.json").exists():
        build(source, compiled)
    genai.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
    for answer in answers(compiled, questions or iter(lambda: input("> "), "")):
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
