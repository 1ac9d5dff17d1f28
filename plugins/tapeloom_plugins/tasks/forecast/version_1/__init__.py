"""Predicting with the first forecaster: an LSTM and a ridge, on series scaled as a whole."""
