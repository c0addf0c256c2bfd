"""The size of an artifact for several chips or bounds. Run: python -m benchmarks.shipping"""

import onnx_inlay as inlay
from benchmarks import exports
from benchmarks.figures import at_most, run_parts, show


def embedder(folder):
    feed_of = exports.embedder(model := folder / "model.onnx")

    def size(name, socs, bounds):
        artifact, flags = folder / name / "model.onnx", {"up_to": {"length": bounds}}
        target, feed = inlay.Qnn(socs), feed_of(20)
        inlay.compile(model, artifact, target, inputs=feed, require_verified=True, **flags)
        return sum(file.stat().st_size for file in artifact.parent.iterdir())

    show("One chip and one bound, MB", (one := size("one", "SM8750", 64)) / 1e6)
    at_most("Four chips", size("chips", "SM8550,SM8650,SM8750,SM8850", 64) / one, 1.15)
    at_most("Two bounds", size("bounds", "SM8750", [32, 64]) / one, 1.3)


if __name__ == "__main__":
    run_parts(embedder)
