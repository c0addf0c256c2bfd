"""The tutorial's files: MiniLM as it was exported, some sentences for it, and a score.

pip install huggingface-hub "tokenizers>=1"
python -m examples.sentences work
"""

import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

EXPORT = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS, SAMPLES = 32, 40


def feeds():
    """Sentences from Python's own documentation."""
    tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json")).compile()
    text = " ".join(" ".join(topics.values()).split())
    for sentence in dict.fromkeys(re.findall(r"[A-Z][a-z ,]{20,150}\.", text)):
        # The tokenizer pads with zeros.
        ids = np.trim_zeros(np.array(tokenizer.encode(sentence).ids, np.int64))[None]
        if ids.size <= MOST_TOKENS:
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def main(folder="work"):
    (samples := Path(folder, "samples")).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(EXPORT, "onnx/model.onnx"), Path(folder, "minilm.onnx"))
    shutil.copyfile(Path(__file__).with_name("scores.py"), Path(folder, "scores.py"))
    new, *others = feeds()
    np.savez(Path(folder, "new.npz"), **new)
    for number, feed in enumerate(others[:SAMPLES]):
        np.savez(samples / f"{number:02}.npz", **feed)


if __name__ == "__main__":
    main(*sys.argv[1:])
