"""An onnxruntime-genai folder in, and one out."""
