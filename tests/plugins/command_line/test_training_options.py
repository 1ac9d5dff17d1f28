import json
import signal

import click
import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support.training import mlp, regression
from tapeloom_plugins.command_line.reporting import print_json
from tapeloom_plugins.command_line.training import training_options


def invoke(body, *arguments):
    @click.command()
    @training_options
    def command(options):
        body(options)

    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def test_the_shared_flags_reach_the_command():
    flags = {"max_steps": 1, "max_epochs": 2, "max_seconds": 3.5, "save_every": 4, "seed": 5}
    flags |= {"threads": 6, "backend": "numpy"}
    seen = []
    invoke(seen.append, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()))
    assert {name: getattr(seen[0], name) for name in flags} == flags
    assert seen[0].strategy.size == 1


def test_a_misspelt_strategy_gets_a_suggestion():
    with pytest.raises(tl.TapeloomError, match="Did you mean 'mpi'"):
        invoke(print, "--strategy", "mpii")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_fit_after_its_step_and_the_handler_is_put_back(number):
    trainer, before = tl.Trainer(mlp(backend="numpy"), "mse"), signal.getsignal(number)

    class Interrupt(tl.Callback):
        def on_step(self, trainer, loss):
            if trainer.progress.steps == 3:
                signal.raise_signal(number)

    def train(options):
        trainer.fit(regression(), max_steps=9, callbacks=[Interrupt(), options.stop])

    assert "Run the same command again" in invoke(train).stderr
    assert trainer.progress.steps == 3
    assert signal.getsignal(number) is before


def test_reports_are_standard_json(capsys):
    print_json({1: np.array([0.5, np.nan]), "pair": (np.int64(2), float("inf"))})
    assert json.loads(capsys.readouterr().out) == {"1": [0.5, None], "pair": [2, None]}
