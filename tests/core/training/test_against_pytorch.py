import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import SEQUENCE, assert_close

OPTIMIZERS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "Adam": {"lr": 0.01}}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["MLP", "RNN", "LSTM", "GRU"])
def test_fifty_steps_track_pytorch(kind, optimizer, dtype, tolerance, backend, torch):
    first = tl.layers.Dense(7, "relu") if kind == "MLP" else getattr(tl.layers, kind)(7)
    model = chain(SEQUENCE, first, tl.layers.Dense(4), dtype=dtype, backend=backend)
    body = (
        torch.nn.Linear(3, 7) if kind == "MLP" else getattr(torch.nn, kind)(3, 7, batch_first=True)
    )
    peer = torch.nn.ModuleDict({"l0": body, "l1": torch.nn.Linear(7, 4)}).to(getattr(torch, dtype))
    theirs = {name.removesuffix("_l0"): p.detach().numpy() for name, p in peer.named_parameters()}
    for name, array in theirs.items():
        array[...] = model.parameters[name]
    settings = OPTIMIZERS[optimizer]
    trainer = tl.Trainer(model, "cross_entropy", getattr(tl.optimizers, optimizer)(**settings))
    updater = getattr(torch.optim, optimizer)(peer.parameters(), **settings)

    for step in range(50):
        inputs = normal(5, 6, 3, seed=step, dtype=dtype)
        labels = (inputs[..., 0] > 0) + 2 * (np.cumsum(inputs[..., 1], axis=1) > 0)
        hidden = body(torch.from_numpy(inputs))
        logits = peer.l1(hidden.relu() if kind == "MLP" else hidden[0])
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.from_numpy(labels))
        updater.zero_grad()
        loss.backward()
        updater.step()
        assert trainer.step(inputs, labels) == pytest.approx(loss.item(), rel=tolerance)
    assert_close(model.parameters, theirs, tolerance)
