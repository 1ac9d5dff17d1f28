import pickle

import attrs

import tapeloom as tl
from tapeloom.extend import Names


@attrs.frozen
class Scale(tl.Layer):
    factor: float = 2.0


def test_a_field_that_is_added_later_takes_its_default(monkeypatch):
    old = pickle.dumps(Scale(3.0))

    @attrs.frozen
    class Later(tl.Layer):
        factor: float = 2.0
        shift: float = 0.5
        axes: tuple[int, ...] = attrs.Factory(tuple)
        twice: float = attrs.Factory(lambda self: 2 * self.factor, takes_self=True)

    monkeypatch.setitem(globals(), "Scale", Later)
    assert pickle.loads(old) == Later(3.0, 0.5, (), 6.0)


def test_fresh_names_skip_those_that_are_taken():
    names = Names(["a_1"])
    assert [names.fresh("a") for _ in range(3)] == ["a", "a_2", "a_3"]
