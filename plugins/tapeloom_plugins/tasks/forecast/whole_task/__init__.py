"""`Forecaster.predict` as an ONNX file, from one series' raw rows to its forecast.

`cleaning` is written for ONNX, since its sizes follow the data. `ensemble` traces the rest.
"""
