"""The contract for file formats, and choosing one for a path."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, ClassVar

import attrs

from tapeloom._base.atomic import atomic_write
from tapeloom._base.errors import FileError, PluginError, UsageError
from tapeloom._base.sharing import read_in_turn
from tapeloom._graph.call import Array
from tapeloom._model.model import Model
from tapeloom._plugins.component import Component, create
from tapeloom._plugins.registry import Entry, registry
from tapeloom._snapshots.sections import Snapshot

_HEAD = 4096
_PICKLE = (
    "is a pickle, which is never loaded because it can run code. "
    "Export its weights as safetensors or npz"
)
_KNOWN_STRANGERS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"\x80[\2-\5][(-\x98]|\([dl]p[01]\n|[]}]q[\0\1]|c[\w.]+\n\w+\n": _PICKLE,
    rb"(?s)PK\x03\x04.{26}[^/]*/data\.pkl": _PICKLE,  # What torch.save writes.
}


@attrs.frozen
class Serializer(Component):
    """A file format. Its fields are the options that `save` and `load` pass on."""

    _kind = "serializers"

    suffixes: ClassVar[tuple[str, ...]] = ()
    """File name endings, such as `(".tape",)`."""

    @classmethod
    def recognises(cls, path: Path, head: bytes) -> bool:
        """Whether it can read `path`, given its first bytes (none for a folder)."""
        return path.name.lower().endswith(cls.suffixes) and not path.is_dir()

    def write(self, snapshot: Snapshot, file: BinaryIO) -> None:
        """Write to a temporary file, which replaces the target only if this returns.

        The file starts empty, and can also be read and moved about in, as h5py needs.
        """
        raise UsageError(f"{type(self).__name__} can be read but not written. Save as .tape.")

    def save(self, snapshot: Snapshot, path: Path, *, backup: bool = False) -> None:
        """Call `write` and put its file in place. Only a format that is a folder overrides it."""
        with atomic_write(path, backup=backup) as file:
            self.write(snapshot, file)

    def read(self, path: Path) -> Snapshot:
        """Return what was written, or raise `FileError`."""
        raise UsageError(f"{type(self).__name__} can be written but not read.")

    def outline(self, path: Path) -> Snapshot:
        """Return the snapshot for display. Its arrays need have only shapes and dtypes."""
        return self.read(path)

    def weights_for(self, model: Model, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        """Rename the weights of a file that has no graph, and names of its own, to fit `model`."""
        return weights


def _classes() -> Iterator[tuple[Entry, type[Serializer]]]:
    for entry in registry.entries("serializers"):
        try:
            cls = entry.load()
        except PluginError:  # A broken format must not cost the others.
            continue
        suffixes = getattr(cls, "suffixes", None)
        if isinstance(suffixes, tuple) and all(isinstance(suffix, str) for suffix in suffixes):
            yield entry, cls


def _only_claimant(
    path: Path, claims: Callable[[type[Serializer]], bool]
) -> type[Serializer] | None:
    """Return the claimant of `path`: a registered one, the first built-in, or an installed one."""
    claimants: list[tuple[str, type[Serializer]]] = []
    for entry, cls in _classes():
        if entry.provider == "tapeloom":
            if claimants:
                break
            if claims(cls):
                return cls
        else:
            with contextlib.suppress(Exception):
                if claims(cls):
                    claimants.append((f"'{entry.provider}:{entry.name}'", cls))
    if len(claimants) > 1:
        names = " and ".join(name for name, _ in claimants)
        raise PluginError(f"{path} is claimed by {names}. Pass one of those as format=.")
    return claimants[0][1] if claimants else None


def _suffixes() -> str:
    return ", ".join(sorted({suffix for _, cls in _classes() for suffix in cls.suffixes}))


def _configured(cls: type[Serializer], path: Path, options: Mapping[str, object]) -> Serializer:
    known = [field.alias for field in attrs.fields(cls)]
    for name in options.keys() - known:
        raise UsageError(
            f"The option {name!r} does not apply to {path}, whose format is {cls.__name__}. "
            f"Its options are: {', '.join(known) or 'none'}."
        )
    return create(cls, options)  # type: ignore[no-any-return]


def writer_for(path: Path, format: str | None, options: Mapping[str, object]) -> Serializer:
    """Return the named serializer, or the one for the suffix of `path` or for that folder."""
    if format is not None:
        cls = registry.find("serializers", format)
    elif path.is_dir():
        return reader_for(path, None, **options)
    elif not (cls := _only_claimant(path, lambda cls: path.name.lower().endswith(cls.suffixes))):
        raise UsageError(f"No format goes by the suffix of {path}. Use one of {_suffixes()}.")
    return _configured(cls, path, options)


def reader_for(
    path: str | os.PathLike[str], format: str | None = None, **options: object
) -> Serializer:
    """Return the named serializer, or the one that recognises the file or folder."""
    path, head = Path(path), b""
    try:
        if not path.is_dir():
            with read_in_turn(path, lambda: path.open("rb")) as file:
                head = file.read(_HEAD)
            if not head:
                raise FileError(f"{path} is empty. Whatever wrote or copied it did not finish.")
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    if format is not None:
        return _configured(registry.find("serializers", format), path, options)
    for pattern, message in _KNOWN_STRANGERS.items():
        # A length prefix can begin like a pickle, but then it goes on with zeros.
        if re.match(pattern, head) and head[3:8] != bytes(5):
            raise FileError(f"{path} {message}.")
    if not (cls := _only_claimant(path, lambda cls: cls.recognises(path, head))):
        raise FileError(
            f"{path} is in no format that is known here: {_suffixes()}, or a run folder."
        )
    return _configured(cls, path, options)
