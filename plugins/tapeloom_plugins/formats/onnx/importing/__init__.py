"""Reading an ONNX file as a graph of ordinary layers."""
