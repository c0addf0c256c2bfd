"""Programs that use onnx-inlay on real models."""
