"""Every `python` block of a page runs, top to bottom, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tapeloom as tl
from support.distributions import install, run_script

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r'^```python title="(.*?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    if absent := re.search(r"No module named '(torch|onnxruntime|mpi4py|cupy)'", result.stderr):
        pytest.skip(f"{absent[1]} is not installed")
    assert result.returncode == 0, result.stderr


def test_the_tutorial_is_the_tested_package_and_works_as_told(tmp_path):
    """Its blocks with a title are files, which need the plugin installed."""
    files = FILE.findall((ROOT / "docs" / "plugin-tutorial.md").read_text("utf-8"))
    package = ROOT / "contrib" / "tapeloom-scale"
    assert [text for name, text in files if "tapeloom_scale/" in name] == [
        (package / name).read_text("utf-8")
        for name in ("tests/version_1.py", "src/tapeloom_scale/__init__.py")
    ]
    for index, (name, text) in enumerate(files):
        if name.startswith("src/"):
            (tmp_path / str(index)).mkdir()
            distribution = name.split("/")[1].replace("_", "-")
            environment = install(tmp_path / str(index), {distribution: text})
        elif name.startswith("tests/"):
            (tmp_path / "test_it.py").write_text(text)
            run_script("import pytest; exit(pytest.main(['test_it.py']))", environment, tmp_path)
        else:
            run_script(text, environment, tmp_path)


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"(?m)^::: tapeloom\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert sorted(listed) == sorted([*tl.__all__, "extend"])
