import json
import os

import click
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support import run_command
from tapeloom.extend import import_extra
from tapeloom_plugins.command_line.program import program
from tapeloom_plugins.tools.conformance.suite import Check


class NoBackward(tl.Layer):
    def forward(self, call):
        call.output[...] = call.xp.sort(call.input)


class Stays(NoBackward):
    differentiable = False


def invoke(*arguments):
    return CliRunner().invoke(program, arguments, catch_exceptions=False)


def test_a_mistake_is_one_short_message():
    result = run_command("insepct", check=False)
    assert result.returncode == 1
    assert "Did you mean 'inspect'" in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_traceback_can_be_asked_for():
    with pytest.raises(AssertionError, match="Traceback"):
        run_command("insepct", env=os.environ | {"TAPELOOM_TRACEBACK": "1"})


def test_a_plugin_adds_a_command(register):
    register(commands={"greet": click.Command("greet", callback=lambda: click.echo("hello"))})
    assert invoke("greet").output == "hello\n"
    assert "greet" in invoke("--help").output


def test_check_passes_a_right_plugin(register):
    register(layers={"Stays": Stays})
    result = invoke("check", "local")
    assert result.exit_code == 0
    assert result.output.endswith(" passed, 0 failed.\n")


def test_check_tells_one_mistake_once(register):
    register(layers={"NoBackward": NoBackward})
    result = invoke("check", "local")
    assert result.exit_code == 1
    assert "FAILED layers.NoBackward" in result.output
    assert " ".join(result.output.split()).count("so its gradient cannot be derived") <= 2
    report = json.loads(invoke("check", "local", "--json").output)
    assert report["failed"] == sum(bool(record["error"]) for record in report["checks"]) > 0


@pytest.mark.parametrize("distribution", ["tapeloom", "local"])
@pytest.mark.parametrize(
    ("load", "counts"),
    [(lambda: import_extra("absent", "all", "It"), (0, 1)), (lambda: __import__("absent"), (1, 0))],
)
def test_check_skips_only_for_an_absent_extra(monkeypatch, distribution, load, counts):
    needy = Check("serializers.Needy", "", "loading", load)
    monkeypatch.setattr("tapeloom_plugins.tools.conformance.command.checks", lambda name: [needy])
    report = json.loads(invoke("check", distribution, "--json").output)
    assert (report["failed"], report["skipped"]) == counts
