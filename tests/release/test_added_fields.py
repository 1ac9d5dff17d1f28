"""A pickle that was made before a field was added to its class gets that field's default."""

import pickle

import attrs
import pytest
from release.cases import RELEASES


def attrs_classes():
    """Return those that the releases' pickles name."""
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(thing := super().find_class(module, name))
            return thing

    for path in (path for release in RELEASES for path in release.glob("pickles/*.pickle")):
        with path.open("rb") as file:
            Listing(file).load()
    return [kind for kind in found if isinstance(kind, type) and attrs.has(kind)]


def test_every_attrs_class_fills_in_the_fields_that_a_pickle_lacks():
    pytest.importorskip("sklearn")
    classes = attrs_classes()
    assert len(classes) > 100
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
