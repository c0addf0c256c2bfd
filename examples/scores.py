"""A score for `--metric scores.py:cosine`."""

import numpy as np


def cosine(feed, expected, actual):
    """Between the two embeddings of a sentence, each the mean over its real tokens."""
    is_real = feed["attention_mask"] > 0
    first, second = (side["last_hidden_state"][is_real].mean(0) for side in (expected, actual))
    return first @ second / (np.linalg.norm(first) * np.linalg.norm(second))
