"""Make the feeds that score a quantised model agree with what it was calibrated for."""

import numpy as np

from onnx_inlay.compiler.compare.samples import Samples
from onnx_inlay.compiler.quantize.calibration import Calibration
from onnx_inlay.compiler.quantize.corners import stretched
from onnx_inlay.compiler.quantize.masks import keeping
from onnx_inlay.compiler.quantize.spreads import EMPTY
from onnx_inlay.compiler.request import Job
from onnx_inlay.feeds.ranges import clipped

_WELL_SAMPLED = 1 / 2
"""Of a given range. Samples that span this much score it to within a bit."""


def scored_feeds(samples: Samples, job: Job, found: Calibration) -> Samples:
    """Change the last feed, so that scoring takes no more runs. A lone real feed is kept too.

    An input that has a given range is stretched over it. Where the feed is made up, a mask holds
    padding and not noise.
    """
    last, changes, said = samples.feeds[-1], {}, []
    is_made_up = len(samples.feeds) > len(job.feeds)
    for name in (name for name, array in last.items() if np.size(array)):
        array, ends = np.asarray(last[name]), found.sampled.get(name, EMPTY)
        if name in found.masks:
            if is_made_up and not np.isin(array, found.masks[name]).all():
                changes[name] = keeping(found.masks[name], array, 1 / 2)
                said.append(f"padding in {name}")
        elif name in job.ranges and array.dtype.kind == "f":
            low, high = job.ranges[name]
            if ends.high - ends.low < _WELL_SAMPLED * (high - low):
                shares = stretched(array.astype(np.float64), np.random.default_rng(0))
                changes[name] = clipped(low + (high - low) * shares, array.dtype, low, high)
                said.append(f"{name} over its whole range")
    if not changes:
        return samples
    kept = max(len(samples.feeds) - 1, 1)
    label = f"{'a feed' if is_made_up else samples.labels[-1]} with {' and '.join(said)}"
    return Samples([*samples.labels[:kept], label], [*samples.feeds[:kept], last | changes])
