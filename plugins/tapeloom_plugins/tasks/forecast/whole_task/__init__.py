"""`Forecaster.predict` as an ONNX file, from one series' raw rows to its forecast.

`cleaning`, `windows` and `ensemble` each write what the forecaster's module of that name computes,
for the one origin after the last value.
"""
