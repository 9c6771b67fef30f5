"""Stands in for NVIDIA's Model Optimizer, and quantizes nothing."""

import shutil


def quantize(onnx_path, *, calibration_data, output_path):
    assert calibration_data["x"].shape[1:] == (3, 32, 32)
    shutil.copyfile(onnx_path, output_path)
