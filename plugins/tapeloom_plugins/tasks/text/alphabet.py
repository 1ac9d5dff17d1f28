"""A model's symbols, and the rules that fold any text onto them."""

import collections
import re
import unicodedata
from collections.abc import Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom.internal import Picklable

PLACEHOLDER = "\N{REPLACEMENT CHARACTER}"
_LINE_END = re.compile("(?<!\r)\r+\n|\r")  # Looking behind keeps a long run from being rescanned.


@attrs.frozen
class Alphabet(Picklable):
    """The characters that a model knows, and the rules that map any text onto their ids.

    The fields are stored with the model. The rules apply in the order given here.

    Attributes:
        symbols: One character for each id.
        normalize: Drop byte order marks, make every line end LF, and compose accents (NFC).
        lowercase: Fold capitals.
        per_byte: A symbol stands for a byte of UTF-8, and not for a character.
        aliases: For characters that are not symbols, the symbol that each counts as.
        unknown: The id of every other character.
        collapse_space: Drop a space that comes first or follows another.
    """

    symbols: str
    normalize: bool = True
    lowercase: bool = False
    per_byte: bool = False
    aliases: Mapping[str, str] = attrs.Factory(dict)
    unknown: int = 0
    collapse_space: bool = False

    def __attrs_post_init__(self) -> None:
        for field in attrs.fields(Alphabet):
            checked(f"An alphabet's {field.name}", getattr(self, field.name), field.type)
        if not 0 <= self.unknown < len(self.symbols):
            raise tl.UsageError(f"The unknown id {self.unknown} is not that of a symbol.")
        for alias, symbol in self.aliases.items():
            if len(alias) != 1 or len(symbol) != 1 or symbol not in self.symbols:
                raise tl.UsageError(f"The alias {alias!r} must be one character, for one symbol.")

    @classmethod
    def discover(
        cls, text: str, *, limit: int, lowercase: bool = False, collapse_space: bool = False
    ) -> "Alphabet":
        """Return the placeholder and the commonest characters of `text`, `limit` in all.

        White space that is not among them counts as a space.
        """
        counts = collections.Counter(cls(PLACEHOLDER, lowercase=lowercase).folded(text))
        del counts[PLACEHOLDER]
        blanks = [*filter(str.isspace, map(chr, range(0x3001)))]  # None lies above U+3000.
        if collapse_space:
            counts = collections.Counter({k: n for k, n in counts.items() if k not in blanks})
            counts[" "] = len(text)
        symbols = "".join(sorted(symbol for symbol, _ in counts.most_common(limit - 1)))
        aliases = {blank: " " for blank in blanks if blank not in symbols and " " in symbols}
        return cls(
            PLACEHOLDER + symbols,
            lowercase=lowercase,
            aliases=aliases,
            collapse_space=collapse_space,
        )

    def __len__(self) -> int:
        return len(self.symbols)

    def folded(self, text: str) -> str:
        """Apply the rules that come before symbols are looked up."""
        if self.normalize:
            text = unicodedata.normalize("NFC", _LINE_END.sub("\n", text.replace("\ufeff", "")))
        if self.lowercase:
            text = text.lower()
        return text.encode(errors="surrogateescape").decode("latin-1") if self.per_byte else text

    @property
    def placeholder(self) -> int | None:
        """The id that stands only for unseen characters, and so is never written, if any does."""
        return self.unknown if self.symbols[self.unknown] == PLACEHOLDER else None

    def ids(self) -> dict[str, int]:
        """Return the id of each symbol and alias."""
        known = {symbol: index for index, symbol in enumerate(self.symbols)}
        return {alias: known[symbol] for alias, symbol in self.aliases.items()} | known

    def encode(self, text: str) -> tuple[tl.Array, int]:
        """Return the ids of `text`, and how many of its characters were unseen."""
        known = self.ids()
        table = np.full(max(map(ord, known)) + 2, -1, np.int32)
        table[[ord(character) for character in known]] = list(known.values())
        codes = np.frombuffer(self.folded(text).encode("utf-32-le", "surrogatepass"), "<u4")
        ids = table[np.minimum(codes, len(table) - 1)]
        unseen = ids < 0
        ids[unseen] = self.unknown
        if self.collapse_space:
            space = ids == known.get(" ", self.unknown)
            space[1:] &= space[:-1].copy()
            ids = ids[~space]
        return ids, int(unseen.sum())

    def decode(self, ids: list[int]) -> str:
        """Return the text that `ids` stand for."""
        text = "".join(self.symbols[index] for index in ids)
        return text.encode("latin-1", "replace").decode(errors="replace") if self.per_byte else text
