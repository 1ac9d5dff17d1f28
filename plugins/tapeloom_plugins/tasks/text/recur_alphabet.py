"""Finding an alphabet that a recur `.net` file can store."""

import collections
import string

from tapeloom_plugins.formats.recur.alphabets import alphabet_of
from tapeloom_plugins.tasks.text.alphabet import Alphabet

_MOST_SYMBOLS = 256  # recur keeps a symbol in a byte.
_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def discover_for_recur(text: str, *, limit: int, lowercase: bool, collapse_space: bool) -> Alphabet:
    """Return the space and the commonest characters of `text`, with recur's rules.

    If not all fit, the commonest of the rest is symbol 0 and the others count as it. A character
    that the text lacks counts as a space. Only ASCII capitals are folded.
    """
    counts = collections.Counter(text.translate(_TO_LOWER) if lowercase else text)
    ranked = [
        character
        for character, _ in counts.most_common()
        if character not in " \0"  # recur's texts end at a NUL.
        and not "\ud800" <= character <= "\udfff"
        and not (collapse_space and character.isspace())
    ]
    room = min(limit, _MOST_SYMBOLS) - 1
    common, rare = (ranked, []) if len(ranked) <= room else (ranked[: room - 1], ranked[room - 1 :])
    settings = {
        "alphabet": "".join(rare[:1] + sorted([" ", *common])),
        "collapse_chars": "".join(sorted(rare[1:])),
        "utf8": True,
        "collapse_space": collapse_space,
        "case_insensitive": lowercase,
    }
    return Alphabet(**alphabet_of(settings))
