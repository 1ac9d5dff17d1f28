"""Whatever is registered is checked, with no list of names and no exemptions."""

import itertools

import pytest

from tapeloom import testing
from tapeloom.extend import registry
from tapeloom_plugins.tools.conformance.suite import absent_extra

CHECKS = {
    subject: list(group)
    for subject, group in itertools.groupby(testing.checks("tapeloom"), lambda one: one.subject)
}


@pytest.mark.parametrize("subject", CHECKS)
def test_conforms(subject):
    for check in CHECKS[subject]:
        try:
            check()
        except testing.ConformanceError as error:
            if absent_extra(error) in ("cupy", "mpi4py"):  # Not in the `test` extra.
                pytest.skip(str(error))
            raise


@pytest.mark.parametrize("kind", ["layers", "losses", "activations"])
def test_every_layer_is_run(kind):
    for entry in registry.entries(kind, third_party=False):
        names = {check.name for check in CHECKS[f"{kind}.{entry.name}"]}
        assert {"stale arena", "backends", "save and load"} <= names, entry.name
