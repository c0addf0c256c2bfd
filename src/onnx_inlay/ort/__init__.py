"""What every layer needs of ONNX Runtime: session options, running, and its errors."""
