"""Running one conformance check of a plugin that a test has registered."""

from tapeloom import testing


def run_checks(name, provider="local"):
    """Run the checks called `name`, of which there must be some."""
    chosen = [check for check in testing.checks(provider) if check.name == name]
    assert chosen, f"No check called {name!r} applies."
    for check in chosen:
        check()
