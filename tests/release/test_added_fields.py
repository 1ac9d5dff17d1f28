"""A pickle that was made before a field was added to its class gets that field's default."""

import importlib
import pkgutil

import attrs
import pytest

from tapeloom.extend import Picklable
from tapeloom_plugins import tasks, training


def attrs_classes(package):
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        # These need an extra, and have no attrs class.
        if any(part in found.name for part in ("sklearn.estimators", ".whole_task", ".onnx_")):
            continue
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, type) and attrs.has(value) and value.__module__ == found.name:
                yield value


@pytest.mark.parametrize("package", [tasks, training])
def test_every_attrs_class_fills_in_the_fields_that_a_pickle_lacks(package):
    classes = list(attrs_classes(package))
    assert len(classes) > 10
    assert [kind for kind in classes if not issubclass(kind, Picklable)] == []
    for kind in classes:
        if kind.__dict__.get("__abstractmethods__"):
            continue
        fields = attrs.fields(kind)
        loaded = object.__new__(kind)
        loaded.__setstate__({f.name: "stored" for f in fields if f.default is attrs.NOTHING})
        for field in fields:
            value = getattr(loaded, field.name)
            if field.default is attrs.NOTHING:
                assert value == "stored"
            elif not isinstance(field.default, attrs.Factory) and not field.converter:
                assert value == field.default, (kind, field.name)
