"""Building and installing small plugin distributions, with no network."""

import os
import subprocess
import sys
import textwrap
import zipfile


def build_wheel(folder, name, source):
    """Write the wheel of a distribution that has one module, which is its entry point."""
    module = name.replace("-", "_")
    info = f"{module}-1.2.dist-info"
    files = {
        f"{module}.py": "import attrs\nimport tapeloom as tl\n" + textwrap.dedent(source),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[tapeloom]\n{module} = {module}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = folder / f"{module}-1.2-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for inner, text in files.items():
            wheel.writestr(inner, text)
    return path


def install(folder, sources):
    """Install a distribution for each name with pip, and return an environment that sees them."""
    wheels = [build_wheel(folder, name, source) for name, source in sources.items()]
    options = "--quiet", "--disable-pip-version-check", "--no-index", "--no-compile", "--target"
    site = folder / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, site, *wheels], check=True)
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_script(script, environment, folder):
    """Run Python in a new process that must succeed, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
