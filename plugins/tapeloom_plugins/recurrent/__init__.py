"""Recurrent cells, backpropagation through time, and parallel streams."""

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


@tl.hookimpl
def tapeloom_sources() -> dict[str, tl.Lazy]:
    return {
        "Streams": tl.Lazy(f"{__name__}.streams:Streams"),
    }
