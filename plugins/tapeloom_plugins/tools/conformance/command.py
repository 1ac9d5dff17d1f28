"""`tapeloom check`."""

import itertools
import textwrap
from typing import Any

import click

from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.tools.conformance.comparing import ConformanceError
from tapeloom_plugins.tools.conformance.suite import Check, absent_extra, checks


@click.command()
@click.argument("distribution")
@json_option
@click.pass_context
def check(context: click.Context, distribution: str, as_json: bool) -> None:
    """Check whatever an installed plugin registers."""
    records = []
    for subject, group in itertools.groupby(checks(distribution), lambda one: one.subject):
        results = [_record(one) for one in group]
        records += results
        if not as_json:
            _report(subject, results)
    failed = sum(record["error"] is not None for record in records)
    skipped = sum(record["needs"] is not None for record in records)
    passed = len(records) - failed - skipped
    if as_json:
        print_json({"passed": passed, "failed": failed, "skipped": skipped, "checks": records})
    else:
        click.echo(f"{passed} passed, {failed} failed{f', {skipped} skipped' if skipped else ''}.")
    context.exit(1 if failed else 0)


def _record(one: Check) -> dict[str, Any]:
    record = {"subject": one.subject, "example": one.example, "check": one.name}
    try:
        one()
    except ConformanceError as error:
        needs = absent_extra(error)
        text = None if needs else str(error).removeprefix(f"{one}: ")
        return {**record, "error": text, "needs": needs}
    return {**record, "error": None, "needs": None}


def _report(subject: str, results: list[dict[str, Any]]) -> None:
    failures = [result for result in results if result["error"]]
    if failures:
        _say(f"FAILED {subject}: {', '.join(dict.fromkeys(one['check'] for one in failures))}", 0)
    elif absent := {result["needs"] for result in results} - {None}:
        _say(f"skip   {subject}: needs {', '.join(sorted(absent))}", 0)
    else:
        _say(f"ok     {subject}: {len(results)} passed", 0)
    # One mistake fails many checks and examples, so only the first failure is shown.
    told: set[str] = set()
    for failure in failures:
        if told.isdisjoint({failure["check"], failure["error"]}):
            name = subject.rpartition(".")[2]
            example = f", for {name}{failure['example']}" if failure["example"] else ""
            _say(f"{failure['check']}{example}:", 7)
            _say(failure["error"], 9)
        told.update({failure["check"], failure["error"]})


def _say(text: str, indent: int) -> None:
    first, later = " " * indent, " " * max(indent, 7)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    click.echo(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=later, **options))
