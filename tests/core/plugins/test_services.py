"""Each service that the core finds by a protocol's name has that protocol's signature."""

import inspect
import pkgutil
import sys
import typing

import pytest

import tapeloom as tl
from tapeloom.extend import registry

MODULES = [found.name for found in pkgutil.walk_packages(tl.__path__, "tapeloom.")]
CONTRACTS = {
    name: value
    for module in MODULES
    for name, value in vars(sys.modules.get(module, tl)).items()
    if isinstance(value, type) and value.__module__ == module
}
SERVICES = [e for e in registry.entries("services", third_party=False) if e.name[0].isupper()]


def assert_follows(function, declared):
    given, wanted = (inspect.signature(each).parameters for each in (function, declared))
    wanted = [parameter for name, parameter in wanted.items() if name != "self"]
    assert list(given)[: len(wanted)] == [parameter.name for parameter in wanted]
    assert all(extra.default is not extra.empty for extra in list(given.values())[len(wanted) :])
    hints = [typing.get_type_hints(each) for each in (function, declared)]
    assert {name: hints[0][name] for name in hints[1]} == hints[1]


@pytest.mark.parametrize("entry", SERVICES, ids=lambda entry: entry.name)
def test_a_service_follows_its_contract(entry):
    contract, offered = CONTRACTS[entry.name], entry.load()
    if isinstance(offered, type):
        assert issubclass(offered, contract)
    elif inspect.ismodule(offered):
        methods = [name for name in vars(contract) if not name.startswith("_")]
        assert methods
        for name in methods:
            assert_follows(getattr(offered, name), getattr(contract, name))
    else:
        assert_follows(offered, contract.__call__)
