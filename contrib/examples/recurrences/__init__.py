"""Published recurrences, each written with `tl.scan` as its paper writes it.

In each module, `build` returns the model, `data` makes up (inputs, targets) for it, and `LOSS` is
its loss. `build` passes its other arguments to `tl.Model`. To train one for a moment:

    cd contrib/examples && python -m recurrences garch
"""
