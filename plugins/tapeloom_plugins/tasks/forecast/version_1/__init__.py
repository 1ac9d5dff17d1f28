"""The forecaster that release 0.1.0 saved: an LSTM and a ridge, on series scaled as a whole.

Its files still predict, resume and retrain with this code, as they did. No new forecaster is
made here. It scales a series by all its training rows, from which a window can tell where the
series goes next.
"""
