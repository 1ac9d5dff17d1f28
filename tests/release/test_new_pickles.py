"""New pickles name only what is public, so no later move needs a row in the table of old paths."""

import io
import pickle

import numpy as np
import pytest
from release.cases import PICKLES, SECOND, SEQUENCES, assert_as_recorded, plain

import tapeloom as tl
from support import chain

PROMISED = sorted(PICKLES.keys() - {"displays", "records", "source"})


def reloaded(thing, protocol=None):
    """Return a copy through pickle, and fail if that names a module which may move."""

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith(("tapeloom._", "tapeloom_plugins")), f"{module}.{name}"
            return super().find_class(module, name)

    return Strict(io.BytesIO(pickle.dumps(thing, protocol))).load()


@pytest.mark.filterwarnings("ignore::tapeloom.TapeloomWarning")
@pytest.mark.parametrize("name", PROMISED)
def test_what_a_release_pickled_is_now_pickled_by_public_names(name):
    if name in ("classifier", "regressor"):
        pytest.importorskip("sklearn")
    old = pickle.loads((SECOND / "pickles" / f"{name}.pickle").read_bytes())
    new = reloaded(old)
    assert_as_recorded(plain(PICKLES[name](new)), plain(PICKLES[name](old)))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_an_interrupted_trainer(protocol):
    class Interrupt(tl.Callback):
        def on_record(self, trainer, record):
            raise KeyboardInterrupt

    trainer = tl.Trainer(chain(("batch", "time", 2), tl.layers.GRU(2)), lambda y, t: abs(y - t))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit((SEQUENCES, SEQUENCES), max_epochs=2, callbacks=[Interrupt()])
    twin = reloaded(trainer, protocol)
    histories = [each.fit((SEQUENCES, SEQUENCES), max_epochs=2) for each in (trainer, twin)]
    assert histories[0] == histories[1] and len(histories[0]) == 2
    np.testing.assert_array_equal(twin.model.parameters.flat, trainer.model.parameters.flat)
