"""From phonemes to a WAV file, with Piper's flow and vocoder on the NPU.

pip install ".[qnn]" huggingface-hub
python -m examples.piper out/piper "ɡʊd mˈɔːɹnɪŋ."
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import onnx_inlay as inlay

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050
GOOD_MORNING = "ɡʊd mˈɔːɹnɪŋ."
# `inlay explain` names the node where the number of frames arises. Each frame is 256 samples.
BOUNDS = {"phonemes": 48, "/Range_1": 128}


def voice():
    return Path(hf_hub_download(*VOICE))


def feed_for(phonemes, noise=0.667):
    config = Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))
    numbers = json.loads(config.read_bytes())["phoneme_id_map"]
    spaced = ["^", "_", *(each for phoneme in phonemes for each in (phoneme, "_")), "$"]
    ids = np.array([[numbers[each][0] for each in spaced]])
    return {
        "input": ids,
        "input_lengths": np.array([ids.size]),
        "scales": np.float32([noise, 1, 0]),
    }


def write_wav(path, sound):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound.ravel().clip(-1, 1) * 32767).astype("<i2").tobytes())


def main(folder="out/piper", phonemes=GOOD_MORNING):
    artifact = Path(folder, "voice.onnx")
    if not artifact.exists():
        chip, sample = inlay.Qnn("SM8750"), feed_for("həlˈoʊ wˈɜːld.")
        plan = inlay.compile(voice(), artifact, chip, inputs=sample, up_to=BOUNDS)
        print(f"{plan.npu_share:.0%} on the NPU, {plan.verification.status}")
    (sound,) = inlay.InferenceSession(artifact).run(None, feed_for(phonemes))
    write_wav(path := Path(folder, "speech.wav"), sound)
    print(f"Wrote {sound.size / RATE:.1f} s to {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
