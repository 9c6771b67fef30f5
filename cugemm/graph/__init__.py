"""ONNX in and out. `model.load_model` reads a file, and `export.to_onnx` writes one.

onnx_file: bytes to nodes. reading: nodes to layers. fusion and head: fewer, larger layers.
walker and numpy_functions: running layers in float.
"""
