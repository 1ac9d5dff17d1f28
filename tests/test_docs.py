"""Every `python` block of a page runs, top to bottom, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    if absent := re.search(r"No module named '(torch|onnxruntime|mpi4py|cupy)'", result.stderr):
        pytest.skip(f"{absent[1]} is not installed")
    assert result.returncode == 0, result.stderr
