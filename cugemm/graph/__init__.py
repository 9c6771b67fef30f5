"""ONNX in and out: operators, simplification and the float walker."""
