import collections
import io
import runpy
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tapeloom as tl
from support import chain, normal
from support.checkpoints import exactly, rich_fit, rich_trainer, small_trainer, state
from tapeloom.extend import read_snapshot, take_snapshot, write_snapshot
from tapeloom_plugins.formats.tape_format import checksums, layout, limits, reading, writing
from tapeloom_plugins.formats.tape_format.serializer import TapeFile

DTYPES = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(endianness="<"),
    arrays.unsigned_integer_dtypes(endianness="<"),
    arrays.floating_dtypes(endianness="<"),
    arrays.complex_number_dtypes(endianness="<"),
    arrays.datetime64_dtypes(endianness="<"),
    arrays.timedelta64_dtypes(endianness="<"),
    st.sampled_from(["<U3", "S2"]),
)
SIMPLE = st.none() | st.booleans() | st.integers(-(2**200), 2**200) | st.text() | st.binary()
KEYS = SIMPLE | st.sampled_from(["$tensor", "$map", "$"]) | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    SIMPLE | st.floats() | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def round_trip(value):
    file = io.BytesIO()
    writing.write_tape({"value": value}, file)
    return reading.parse_tape(io.BytesIO(file.getvalue()), "memory")["value"]


@settings(max_examples=100)
@given(VALUES)
def test_plain_data_comes_back_with_its_types(value):
    assert exactly(round_trip(value)) == exactly(value)


def test_numpy_scalars_and_generator_state_come_back():
    random = np.random.default_rng(1)
    value = [np.float32(0.1), np.float64(2), np.int8(-3), np.True_, np.datetime64("2020-01-02")]
    value += [random.bit_generator.state, np.random.MT19937(1).state]
    assert exactly(round_trip(value)) == exactly(value)
    assert round_trip([np.str_("é"), collections.Counter("aab")]) == ["é", {"a": 2, "b": 1}]


@pytest.mark.parametrize("segment_bytes", [64, 192, layout.SEGMENT_BYTES])
def test_any_memory_order_and_size_comes_back_writable(monkeypatch, segment_bytes):
    monkeypatch.setattr(layout, "SEGMENT_BYTES", segment_bytes)
    monkeypatch.setattr(writing, "_CHUNK_BYTES", 50)
    grid = normal(16, 12)
    originals = [grid, grid.T, grid[::-2, 1::3], grid.astype(">f8"), np.broadcast_to(1.5, (9, 7))]
    originals += [np.array(["seven", "eight"] * 9)[::-1], np.zeros((0, 3)), np.array(2)]
    for original, loaded in zip(originals, round_trip(originals), strict=True):
        np.testing.assert_array_equal(loaded, original)
        assert loaded.shape == original.shape
        assert loaded.flags.writeable


def test_writing_to_a_mapped_array_leaves_the_file_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAPPED_BYTES", 1)
    write_snapshot({"a": np.ones(5000)}, tmp_path / "a.tape")
    read_snapshot(tmp_path / "a.tape")["a"][:] = 0
    assert read_snapshot(tmp_path / "a.tape")["a"].all()


def test_checksums_in_pieces_equal_zlib(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_BYTES", 1000)
    monkeypatch.setattr(checksums.os, "cpu_count", lambda: 4)
    buffers = [np.random.default_rng(n).bytes(n) for n in (0, 1, 999, 1000, 1001, 3000, 12345)]
    with checksums.Checksums(buffers) as pending:
        assert pending.result() == [zlib.crc32(buffer) for buffer in buffers]


def test_trainer_and_stream_come_back_whole(tmp_path):
    trainer = rich_fit(rich_trainer(), 7)
    tl.save(trainer, tmp_path / "a.tape")
    assert state(tl.load_trainer(tmp_path / "a.tape", backend="numpy", threads=1)) == state(trainer)
    stream = trainer.model.stream()
    stream.step(normal(2, 3))
    tl.save(stream, tmp_path / "b.tape")
    loaded = tl.load_stream(tmp_path / "b.tape", backend="numpy")
    np.testing.assert_array_equal(loaded.step(normal(2, 3)), stream.step(normal(2, 3)))


def test_tied_weights_stay_tied(tmp_path):
    x, weight = tl.Input("x", ("batch", 3)), tl.Parameter((2, 3), "fan_in_uniform", name="w")
    code = tl.layers.Dense(2, bias=False)(x, parameters={"weight": weight})
    y = tl.layers.Dense(3, bias=False)(code, parameters={"weight": weight.share(transposed=True)})
    tl.save(tl.Model(x, y, backend="numpy"), tmp_path / "a.tape")
    model = tl.load(tmp_path / "a.tape", backend="numpy")
    model.parameters["w"][...] = w = normal(2, 3)
    assert list(model.parameters) == ["w"]
    np.testing.assert_allclose(model.predict(np.eye(3, dtype="f")), w.T @ w, rtol=1e-5)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        object(),
        "\ud800",
        np.array([None]),
        np.zeros(1, "i4,f4"),
        np.array(["a"], np.dtypes.StringDType()),
        np.ma.masked_array([1], [True]),
        {frozenset(): 1},
        nested(limits.NESTING),
        circular(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_fails_at_save_and_names_the_key(tmp_path, value):
    model = small_trainer().model
    tl.save(model, tmp_path / "a.tape")
    before = (tmp_path / "a.tape").read_bytes()
    model.metadata["notes"] = {"odd": value}
    with pytest.raises(tl.UsageError, match=r"metadata\['notes'\]\['odd'\]"):
        tl.save(model, tmp_path / "a.tape")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_the_deepest_metadata_that_saves_also_loads(tmp_path):
    model = small_trainer().model
    model.metadata["deep"] = nested(limits.NESTING - 2)
    tl.save(model, tmp_path / "a.tape")
    assert tl.load(tmp_path / "a.tape", backend="numpy").metadata == model.metadata


def test_metadata_may_take_100_megabytes(tmp_path):
    write_snapshot({"metadata": {"blob": bytes(10**8)}}, tmp_path / "a.tape")
    assert len(read_snapshot(tmp_path / "a.tape")["metadata"]["blob"]) == 10**8
    (tmp_path / "a.tape").unlink()


@pytest.mark.parametrize("limit", ["INDEX_BYTES", "METADATA_BYTES", "NODES", "NESTING"])
def test_each_limit_holds_for_saving_and_loading(tmp_path, monkeypatch, limit):
    model = small_trainer().model
    model.metadata["note"] = "something"
    tl.save(model, tmp_path / "a.tape")
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(tl.UsageError, match="over"):
        tl.save(model, tmp_path / "a.tape")
    with pytest.raises(tl.FileError, match="over"):
        tl.load(tmp_path / "a.tape")


def test_saving_copies_no_tensor(tmp_path):
    model = chain(("batch", 1024), tl.layers.Dense(2048), backend="numpy")
    tl.save(model, tmp_path / "a.tape")
    tracemalloc.start()
    tl.save(model, tmp_path / "a.tape")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.tape").stat().st_size / 20
    assert state(tl.load(tmp_path / "a.tape", backend="numpy")) == state(model)


SAVE_AT_EXIT = """
import atexit
import numpy as np
from tapeloom.extend import read_snapshot, write_snapshot
atexit.register(lambda: print(read_snapshot("a.tape")["a"].sum()))
atexit.register(write_snapshot, {"a": np.ones(2**21)}, "a.tape")
"""


def test_a_large_file_saves_and_loads_while_the_program_exits(tmp_path):
    command = [sys.executable, "-c", SAVE_AT_EXIT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stderr, float(result.stdout)) == ("", 2**21)


def test_the_example_reader_reads_everything_without_tapeloom(tmp_path, monkeypatch):
    example = Path(__file__).parents[4] / "contrib" / "examples" / "read_tape.py"
    assert "import tapeloom" not in example.read_text("utf-8")
    names = runpy.run_path(str(example))
    monkeypatch.setattr(layout, "SEGMENT_BYTES", 128)
    trainer = rich_fit(rich_trainer(), 3)
    odd = {7: (-(2**100), np.float32(3)), "$": np.zeros((0, 2)), (1, 2): {"$a": np.array(["é"])}}
    trainer.model.metadata["odd"] = odd
    tl.save(trainer, tmp_path / "a.tape")
    assert exactly(names["read_tape"](tmp_path / "a.tape")) == state(trainer)


def test_plain_msgpack_reads_the_whole_file(tmp_path):
    trainer = rich_fit(rich_trainer(), 3)
    trainer.model.metadata[7] = (2**100,)
    tl.save(trainer, tmp_path / "a.tape")
    data = (tmp_path / "a.tape").read_bytes()
    header, *body, index, (offset, length, checksum) = msgpack.Unpacker(io.BytesIO(data))
    assert header == ["tapeloom", 1]
    assert {type(item) for item in body} == {bytes, type(None)}
    assert zlib.crc32(data[:11] + data[offset : offset + length]) == checksum
    assert index["snapshot"]["graph"]["nodes"][0]["layer"]["name"] == "LSTM"
    for name, array in trainer.model.parameters.items():
        tensor = index["snapshot"]["parameters"][name]["$tensor"]
        stored = np.frombuffer(data, tensor["dtype"], array.size, tensor["offset"])
        np.testing.assert_array_equal(stored.reshape(tensor["shape"]), array)
        assert (tensor["offset"] % 64, tensor["crc32"]) == (0, zlib.crc32(stored))


def test_weights_that_change_during_a_save_still_give_a_sound_file(tmp_path):
    model = chain(("batch", 3), tl.layers.Dense(2))

    class Training(io.BytesIO):
        def write(self, data):
            written = super().write(data)
            model.parameters.flat[...] += 1
            return written

    TapeFile().write(take_snapshot(model), file := Training())
    (tmp_path / "a.tape").write_bytes(file.getvalue())
    assert list(tl.load(tmp_path / "a.tape").parameters) == list(model.parameters)
