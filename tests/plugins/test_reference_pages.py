"""The tables of layers and of ONNX operators are complete."""

import re
from pathlib import Path

import pytest

from tapeloom.extend import registry

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("kind", "page"),
    [("layers", "layers.md"), ("activations", "layers.md"), ("onnx_operators", "onnx.md")],
)
def test_every_built_in_is_listed(kind, page):
    entries = registry.entries(kind, third_party=False)
    names = {entry.name.removeprefix("ai.onnx.ml.") for entry in entries}  # It heads their row.
    assert names
    assert names <= set(re.findall(r"\w+", (DOCS / page).read_text("utf-8")))
