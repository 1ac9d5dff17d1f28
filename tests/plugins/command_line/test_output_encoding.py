"""Redirected output is UTF-8, whatever the locale. On Windows the locale's is a code page."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from support import run_command
from tapeloom_plugins.command_line.program import program

LOCALES = {
    "cp1252": {"PYTHONIOENCODING": "cp1252"},
    "C": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoding")
    (folder / "a.txt").write_text("ā" * 2000, encoding="utf-8")
    arguments = ["text", "train", folder / "a.txt", "--run", folder / "Māori", "--max-steps", 2]
    arguments += ["--backend", "numpy", "--units", 4]
    assert CliRunner().invoke(program, list(map(str, arguments))).exit_code == 0
    return folder


@pytest.mark.parametrize(
    ("locale", "command", "expected"),
    [
        ("cp1252", "text sample Māori --backend numpy --length 3 --temperature 0", "āāā"),
        ("C", "text sample Māori --backend numpy --length 3 --temperature 0", "āāā"),
        ("cp1252", "verify Māori", "Māori"),
        ("C", "verify Māori", "Māori"),
        ("cp1252", "report Māori", "Māori"),
        ("cp1252", "new-plugin Māori/highway", "Māori"),
    ],
)
def test_users_text_stays_text(folder, locale, command, expected):
    if command.startswith("report"):
        pytest.importorskip("matplotlib")
    result = run_command(*command.split(), cwd=folder, env=os.environ | LOCALES[locale])
    assert expected in result.stdout


@pytest.mark.parametrize("locale", LOCALES)
def test_so_it_does_in_an_error(locale):
    result = run_command("verify", "Māori.tape", check=False, env=os.environ | LOCALES[locale])
    assert "Cannot read Māori.tape" in result.stderr


def test_half_a_character_is_escaped():
    script = """
import click, tapeloom as tl
from tapeloom_plugins.command_line.program import main
say = click.Command("say", callback=lambda: click.echo("a" + chr(0xD83D)))
tl.register(type("Say", (), {"tapeloom_commands": tl.hookimpl(lambda: {"say": say})}), "say")
main()
"""
    assert subprocess.check_output([sys.executable, "-c", script, "say"]).strip() == rb"a\ud83d"
