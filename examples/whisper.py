"""From Whisper-tiny's ONNX files to a transcript, on the NPU.

pip install ".[qnn]" huggingface-hub transformers scipy
python -m examples.whisper out/whisper out/piper/speech.wav
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import transformers
from huggingface_hub import hf_hub_download
from scipy import signal
from scipy.io import wavfile

import onnx_inlay as inlay

EXPORT, ORIGINAL = "Xenova/whisper-tiny", "openai/whisper-tiny"
PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
MOST_TOKENS, RATE = 32, 16000
OWN, CROSS = (
    [f"{layer}.{side}.{kind}" for layer in range(4) for kind in ("key", "value")]
    for side in ("decoder", "encoder")
)
STEP_OUTPUTS = ["logits", *(f"present.{name}" for name in OWN)]


def features_of(path):
    rate, samples = wavfile.read(path)
    sound = signal.resample_poly(samples / 32768, RATE, rate)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(ORIGINAL)
    return dict(extractor(sound, sampling_rate=RATE, return_tensors="np"))


def prompt_feed(ids, heard):
    empty = {f"past_key_values.{name}": np.zeros((1, 6, 0, 64), "f") for name in OWN + CROSS}
    return empty | {"input_ids": np.array([ids]), "encoder_hidden_states": heard}


def as_past(names, arrays):
    return {f"past_key_values.{name}": array for name, array in zip(names, arrays, strict=True)}


def bind_once(binding, name, array):
    """In the NPU's shared memory, where the machine has any, a run does not copy it."""
    npus = (each for each in ort.get_ep_devices() if each.ep_name == "QNNExecutionProvider")
    shared = (npu.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE) for npu in npus)
    memory = next(filter(None, shared), None)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=memory)
    value.update_inplace(array)
    binding.bind_ortvalue_input(name, value)
    return value


def transcribe(sessions, features, prompt, end):
    """Returns the tokens. A source's sessions take a flag that the artifacts hold as a constant."""
    encoder, first, step = sessions
    takes_flag = any(value.name == "use_cache_branch" for value in step.get_inputs())
    off, on = (
        {"use_cache_branch": np.array([flag])} if takes_flag else {} for flag in (False, True)
    )
    (heard,) = encoder.run(["last_hidden_state"], features)
    wanted = [*STEP_OUTPUTS, *(f"present.{name}" for name in CROSS)]
    logits, *caches = first.run(wanted, prompt_feed(prompt, heard) | off)
    # The cross-attention's keys and values are 18 MB, and the same for every token.
    binding, unchanging = step.io_binding(), as_past(CROSS, caches[len(OWN) :])
    unchanging |= {"encoder_hidden_states": heard, **on}
    _kept_alive = [bind_once(binding, name, array) for name, array in unchanging.items()]
    tokens, own = [], caches[: len(OWN)]
    while (token := int(logits[0, -1].argmax())) != end and len(prompt + tokens) <= MOST_TOKENS:
        tokens.append(token)
        for name, array in (as_past(OWN, own) | {"input_ids": np.array([[token]])}).items():
            binding.bind_cpu_input(name, array)
        for name in STEP_OUTPUTS:
            binding.bind_output(name)
        step.run_with_iobinding(binding)
        logits, *own = binding.copy_outputs_to_cpu()
    return tokens


def build(folder, encoder, decoder, features, prompt):
    """The encoder is not verified here, as the emulator takes minutes for each run of it."""
    chip, quickly = inlay.Qnn("SM8750"), {"verify": False, "speed": "off"}
    heard = ort.InferenceSession(encoder).run(["last_hidden_state"], features)[0]
    feed = prompt_feed(prompt, heard)
    wanted = [f"present.{name}" for name in OWN + CROSS]
    caches = ort.InferenceSession(decoder).run(wanted, feed | {"use_cache_branch": [False]})
    only_states = {"keep_output": "last_hidden_state", **quickly}
    inlay.compile(encoder, folder / "encoder.onnx", chip, inputs=features, **only_states)
    no_cache = {"const": {"use_cache_branch": False}, **quickly}
    inlay.compile(decoder, folder / "first.onnx", chip, inputs=feed, **no_cache)
    inlay.compile(
        decoder,
        folder / "step.onnx",
        chip,
        inputs=feed | as_past(OWN + CROSS, caches) | {"input_ids": np.array([prompt[-1:]])},
        const={"use_cache_branch": True},
        up_to={"past_decoder_sequence_length": MOST_TOKENS},
        keep_output=STEP_OUTPUTS,
    )


def main(folder, recording):
    folder, features = Path(folder), features_of(recording)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ORIGINAL)
    prompt = tokenizer.convert_tokens_to_ids(list(PROMPT))
    encoder = hf_hub_download(EXPORT, "onnx/encoder_model.onnx")
    decoder = hf_hub_download(EXPORT, "onnx/decoder_model_merged.onnx")
    if not (folder / "step.onnx").exists():
        build(folder, encoder, decoder, features, prompt)
    sides = {
        "CPU": [ort.InferenceSession(path) for path in (encoder, decoder, decoder)],
        "NPU": [inlay.InferenceSession(folder / f"{n}.onnx") for n in ("encoder", "first", "step")],
    }
    for side, sessions in sides.items():
        tokens = transcribe(sessions, features, prompt, tokenizer.eos_token_id)
        print(f"{side}:{tokenizer.decode(tokens)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
