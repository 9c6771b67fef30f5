"""From a float ONNX file to a QDQ one."""
