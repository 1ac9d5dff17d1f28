"""`tapeloom new-plugin`."""

import keyword
import re
import shlex
import string
import sys
from importlib import resources
from pathlib import Path

import click

import tapeloom as tl
from tapeloom.extend import registry

_HOOKS = {
    "cell": "layers",
    "layer": "layers",
    "activation": "activations",
    "optimizer": "optimizers",
    "serializer": "serializers",
}
_NEEDED = {"tapeloom", "tapeloom_plugins", "numpy", "attrs", "attr", "click", "msgpack", "pluggy"}
_NEEDED |= {"filelock", "markupsafe", "tqdm", "threadpoolctl", "pytest"}


@click.command("new-plugin")
@click.argument("name", type=click.Path(path_type=Path))
@click.option(
    "--kind", type=click.Choice(list(_HOOKS)), default="layer", help="What the plugin provides."
)
def new_plugin(name: Path, kind: str) -> None:
    """Write a working plugin package into the folder NAME.

    Start with `--kind cell` for a recurrent layer: you write one step forward, and Tapeloom derives
    the rest. Without `--kind`, it writes a plain layer.
    """
    names = _names(name.resolve().name, _HOOKS[kind])
    if name.exists() and (not name.is_dir() or any(name.iterdir())):
        raise tl.UsageError(f"{name} already exists. Choose another name, or remove it first.")
    source = Path("src", names["module"], "__init__.py")
    names |= {"kind": kind, "source": source.as_posix(), "version": tl.__version__}
    names["usage"] = _filled(f"{kind}_usage.py", names).rstrip()
    names["indented_usage"] = re.sub(r"(?m)^(?=.)", "    ", names["usage"])
    for path, template in {
        Path("pyproject.toml"): "pyproject.toml",
        Path("README.md"): "README.md",
        source: f"{kind}.py",
        Path("tests", f"test_{names['module']}.py"): "tests.py",
    }.items():
        (name / path).parent.mkdir(parents=True, exist_ok=True)
        (name / path).write_text(_filled(template, names), encoding="utf-8")
    folder = shlex.quote(str(name if name.is_absolute() else f"./{name}"))
    click.echo(
        f"Wrote the {kind} {names['class']} in {name / source}. Next:\n\n"
        f"  pip install -e {folder} pytest\n"
        f"  tapeloom check {names['distribution']}\n"
        f"  pytest {folder}"
    )


def _names(distribution: str, hook: str) -> dict[str, str]:
    """Derive a module and a class that clash with nothing of Python's or Tapeloom's."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_.][A-Za-z0-9]+)*", distribution):
        raise tl.UsageError(
            f"{distribution!r} cannot name a package. Start with a letter, and use letters, digits "
            "and hyphens, as in 'tapeloom-highway'."
        )
    words = re.split(r"[-_.]", distribution)
    module = "_".join(words).lower()
    if module in _NEEDED:
        raise tl.UsageError(f"Installing {distribution!r} would replace a package that it needs.")
    if keyword.iskeyword(module) or module in {*sys.stdlib_module_names, "test", "tests"}:
        module += "_plugin"
    words = words[1:] if words[0].lower() == "tapeloom" else words
    title = "".join(word[0].upper() + word[1:] for word in words)
    taken = {entry.name.lower() for entry in registry.entries(hook, third_party=False)}
    if title.lower() in {*taken, "path"} or keyword.iskeyword(title) or not title.isidentifier():
        title = f"My{title}"
    return {"distribution": distribution, "module": module, "class": title, "suffix": module}


def _filled(template: str, names: dict[str, str]) -> str:
    path = resources.files(__package__) / "templates" / f"{template}.in"
    return string.Template(path.read_text(encoding="utf-8")).substitute(names)
