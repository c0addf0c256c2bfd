"""The fused ops that ONNX Runtime's optimisers and Olive write, spelt out as plain ones.

This comes before all else, and holds at any size. So padding, the analyses and the quantiser
need not know these ops, and an op that the CPU lacks has a reference. Start at `expansion.py`.
"""
