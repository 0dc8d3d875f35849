"""ONNX models, and ONNX Runtime."""
