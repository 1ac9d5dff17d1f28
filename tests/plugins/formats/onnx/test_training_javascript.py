"""The JavaScript in the docs trains a train-step file, with each of ONNX Runtime's npm packages."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_training import trainer_of

PAGE = Path(__file__).parents[4] / "docs" / "onnx-training.md"


@pytest.mark.parametrize("package", ["onnxruntime-node", "onnxruntime-web"])
def test_the_documented_loop_matches_the_trainer(package, tmp_path):
    modules = Path(os.environ.get("TAPELOOM_NODE_MODULES", "node_modules")).resolve()
    if not shutil.which("node") or not (modules / package).is_dir():
        pytest.skip(f"needs Node.js, and {package} in the folder that TAPELOOM_NODE_MODULES names")
    x = tl.Input("x", ("batch", "time", 4))
    last = tl.layers.LSTM(8, return_sequences=False)(x)
    y = tl.layers.Dense(3)(tl.layers.BatchNorm()(last))
    trainer = trainer_of(x, y, "cross_entropy", tl.optimizers.Adam(0.01, eps=1e-4))
    tl.save(trainer, tmp_path / "step.onnx", graph="train_step")
    batches = [(normal(6, 3 + n, 4, seed=n), (np.arange(6) + n) % 3) for n in range(8)]
    listed = [
        {"values": x.ravel().tolist(), "shape": x.shape, "labels": y.tolist()} for x, y in batches
    ]

    (loop,) = re.findall(r"```js\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (tmp_path / "node_modules").symlink_to(modules)
    (tmp_path / "train.mjs").write_text(
        f"const batches = {json.dumps(listed)};\n"
        + loop.replace('"onnxruntime-node"', json.dumps(package))
        + "for (const name in state) console.log(JSON.stringify("
        "[name, Array.from(state[name].data, Number)]));"
    )
    printed = subprocess.check_output(["node", "train.mjs"], cwd=tmp_path, text=True).splitlines()

    losses = [trainer.step(*batch) for batch in batches]
    np.testing.assert_allclose(list(map(float, printed[: len(losses)])), losses, 1e-4)
    state = dict(map(json.loads, printed[len(losses) :]))
    assert state["updates"] == [len(batches)]
    for name, array in trainer.parameters.items():
        np.testing.assert_allclose(state[name], array.ravel(), 1e-4, 1e-5, err_msg=name)
