import contextlib
import io
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
import zipfile

import msgpack
import pytest

import tapeloom as tl
from support import chain, normal
from support.checkpoints import (
    flip,
    put_together,
    rich_fit,
    rich_trainer,
    small_trainer,
    state,
    take_apart,
)
from tapeloom_plugins.formats.tape_format.reading import parse_tape
from tapeloom_plugins.tools.file_commands.convert import convert
from tapeloom_plugins.tools.file_commands.inspect import inspect

ROUNDS = int(os.environ.get("TAPELOOM_FUZZ_ROUNDS", "200"))
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 2**31, 2**63, 0.5, float("nan"), "", "l0", "os:system", b"x"),
    *([], [[]], [0], [2**40, 2**40], ["a"], {}, {"a": 1}, {"$tuple": [1]}, {"$tuple": 1}),
    *({"$map": [[[], 1]]}, {"$map": [[1, 2]]}, {"$integer": "f" * 400}, {"$integer": "z"}),
    *({"$scalar": ["<f4", b"abcd"]}, {"$scalar": ["|O", b"12345678"]}, {"$tensor": {}}),
    msgpack.ExtType(1, b"x"),
]


@pytest.fixture
def path(tmp_path):
    model = chain(("batch", 2), tl.layers.Dense(1), backend="numpy")
    trainer = tl.Trainer(model, "mse")
    trainer.step(normal(2, 2), normal(2, 1))
    tl.save(trainer, tmp_path / "a.tape")
    return tmp_path / "a.tape"


def test_every_changed_byte_and_every_truncation_is_detected(path):
    data = path.read_bytes()
    for at, byte in enumerate(data):
        # CRC-32 finds any one changed byte. The ends have none, so they get every value.
        for change in range(1, 256) if at < 12 or at >= len(data) - 24 else (1, 0xFF):
            with pytest.raises(tl.FileError):
                parse_tape(io.BytesIO(data[:at] + bytes([byte ^ change]) + data[at + 1 :]), path)
        with pytest.raises(tl.FileError):
            parse_tape(io.BytesIO(data[:at]), path)
    with pytest.raises(tl.FileError):
        parse_tape(io.BytesIO(data + b"\xc0"), path)


@pytest.mark.parametrize(
    ("position", "part"),
    [
        (3, "the header"),
        (10, "the header"),
        (20, r"padding .* parameters\['l0.weight'\]"),
        (128, r"tensor parameters\['l0.bias'\]"),
        (192, r"tensor optimizer\['mean'\]\['l0.weight'\]"),
        (-100, "the index"),
        (-20, "the trailer"),
    ],
)
def test_the_damaged_part_is_named_and_nothing_is_touched(path, position, part):
    model = chain(("batch", 2), tl.layers.Dense(1), seed=9, backend="numpy")
    before = state(model)
    flip(path, position)
    with pytest.raises(tl.FileError, match=f"is damaged: .*{part}"):
        tl.load_weights(model, path)
    assert state(model) == before


def torch_archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.tape", "a.npz", "a.safetensors", "a.pt"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (torch_archive(), "is a pickle"),
        *((pickle.dumps({"a": normal(2)}, protocol), "is a pickle") for protocol in range(6)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_common_strangers_have_their_own_message(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tl.FileError, match=message):
        tl.load(tmp_path / name)


def test_a_newer_format_is_not_called_damage(path):
    body, index = take_apart(path.read_bytes())
    header = body[:10] + b"\x02"
    for content in (put_together(header + body[11:], index), header + b"another layout"):
        path.write_bytes(content)
        with pytest.raises(tl.FileError, match=r"version 2 of the \.tape format.*Upgrade"):
            tl.load(path)


def test_a_missing_plugin_is_named_with_its_distribution(path):
    body, index = take_apart(path.read_bytes())
    index["snapshot"]["graph"]["nodes"][0]["layer"].update(provider="acme-layers", name="Wave")
    path.write_bytes(put_together(body, index))
    with pytest.raises(tl.PluginError, match=r"'Wave'.*'acme-layers'.*Install"):
        tl.load(path)


def test_the_model_loads_without_the_plugin_of_its_optimizer(path):
    expected, other = state(model := tl.load(path, backend="numpy")), path.with_name("b.tape")
    body, index = take_apart(path.read_bytes())
    index["snapshot"]["trainer"]["settings"]["optimizer"].update(provider="acme", name="Lion")
    path.write_bytes(put_together(body, index))
    convert.callback(path, other, None, None, False, True, {})
    tl.load_weights(model, path)
    assert [state(tl.load(p, backend="numpy")) for p in (path, other)] == [expected] * 2
    with pytest.raises(tl.PluginError, match=r"'Lion'.*'acme'"):
        tl.load_trainer(path)


def test_huge_claims_are_refused_without_allocating(path):
    data = path.read_bytes()
    body, tensor = take_apart(data)
    tensor["snapshot"]["parameters"]["l0.weight"]["$tensor"]["shape"] = [2**20, 2**10]
    graph = take_apart(data)[1]
    graph["snapshot"]["graph"]["parameters"]["l0.weight"]["shape"] = [2**20, 2**10]
    repeated = take_apart(data)[1]
    repeated["snapshot"]["metadata"]["a"] = [repeated["snapshot"]["parameters"]["l0.bias"]] * 99
    arrays_in_arrays = b"\xdd\x00\x00\xff\xff" * 1000 + bytes(2**16)
    tl.load(path, backend="numpy")
    tracemalloc.start()
    for index in (tensor, graph, repeated, b"\xc6\xff\xff\xff\xff", arrays_in_arrays):
        path.write_bytes(put_together(body, index))
        with pytest.raises(tl.FileError):
            tl.load(path, backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


CAPPED = """
import resource, sys
import tapeloom as tl
tl.load_trainer("a.tape", backend="numpy")
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 2**26
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in sys.argv[1:]:
    try:
        tl.load_trainer(name, backend="numpy")
    except tl.FileError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on address space")
def test_huge_claims_are_refused_under_a_memory_cap(path):
    data, huge = path.read_bytes(), [2**20, 2**14]
    body, tensor = take_apart(data)
    tensor["snapshot"]["optimizer"]["mean"]["l0.weight"]["$tensor"]["shape"] = huge
    graph = take_apart(data)[1]
    graph["snapshot"]["graph"]["parameters"]["l0.weight"]["shape"] = huge
    files = {
        "claims 68,719,476,736 bytes": put_together(body, tensor),
        "should have (1048576, 16384)": put_together(body, graph),
        "not one whole msgpack value": put_together(body, b"\xdd\xff\xff\xff\xff"),
        "the trailer": data[:-13] + (2**62).to_bytes(8) + data[-5:],
    }
    names = [f"{number}.tape" for number in range(len(files))]
    for name, content in zip(names, files.values(), strict=True):
        path.with_name(name).write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", CAPPED, *names], cwd=path.parent)
    for expected, line in zip(files, output.decode().splitlines(), strict=True):
        assert expected in line


@pytest.mark.parametrize("depth", [200, 900, 100_000])
def test_deep_nesting_is_refused(path, depth):
    start = b"\x82\xadsegment_bytes\x40\xa8snapshot\x81\xa1a"
    path.write_bytes(put_together(path.read_bytes()[:11], start + b"\x91" * depth + b"\x00"))
    with pytest.raises(tl.FileError, match="nested over 100 deep"):
        tl.load(path)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_invalid_content_under_a_valid_checksum_gives_only_our_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    path, chance = tmp_path / "v000001.tape", random.Random(0)
    trainer = rich_fit(rich_trainer(), 7)
    tl.save(trainer, path)
    data, refused = path.read_bytes(), 0
    for _ in range(ROUNDS):
        body, index = take_apart(data)
        if chance.random() < 0.2:
            packed = bytearray(msgpack.packb(index))
            packed[chance.randrange(len(packed))] = chance.randrange(256)
            index = bytes(packed)
        else:
            container, key = chance.choice(list(places(index)))
            container[key] = chance.choice(ODD_VALUES)
            if chance.random() < 0.2:
                del container[key]
        path.write_bytes(put_together(body, index))
        with contextlib.suppress(tl.TapeloomError):
            inspect.callback(path, {}, chance.random() < 0.5)
        with contextlib.suppress(tl.TapeloomError):
            tl.load(path, backend="numpy").predict(normal(1, 2, 3))
        with contextlib.suppress(tl.TapeloomError):
            tl.load_weights(small_trainer().model, path, partial=True)
        with contextlib.suppress(tl.TapeloomError):
            convert.callback(path, tmp_path / "b.tape", None, None, False, False, {})
        with contextlib.suppress(tl.TapeloomError), warnings.catch_warnings(action="ignore"):
            rich_fit(rich_trainer(), 8, callbacks=[tl.callbacks.Checkpoints(tmp_path, keep=None)])
        for later in sorted(tmp_path.glob("v*.tape"))[1:]:
            later.unlink()
        try:
            with warnings.catch_warnings(action="ignore"):
                tl.load_trainer(path, backend="numpy")
        except tl.TapeloomError:
            refused += 1
    assert refused > ROUNDS / 2
