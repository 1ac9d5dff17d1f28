"""Recurrent cells, and backpropagation through time."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "RNN": tl.Lazy(f"{__name__}.rnn:RNN"),
        "LSTM": tl.Lazy(f"{__name__}.lstm:LSTM"),
        "GRU": tl.Lazy(f"{__name__}.gru:GRU"),
    }


@tl.hookimpl
def tapeloom_drivers() -> dict[str, tl.Lazy]:
    return {
        "bptt": tl.Lazy(f"{__name__}.driver:BPTT"),
    }
