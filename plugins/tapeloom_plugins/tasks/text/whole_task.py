"""A text model as an ONNX file, from characters to the probabilities of each next one."""

import unicodedata

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.whole_task import TaskFile, Value, concatenate
from tapeloom_plugins.tasks.text.alphabet import Alphabet
from tapeloom_plugins.tasks.text.predictor import Predictor

_FOLDED_CODES = 0x30000  # No later character has a lower case or a composed form.
_ACCENTS = range(0x300, 0x370)
_CONTEXTUAL_CAPITALS = "Σİ"  # Their lower case depends on what follows, or is two characters.


def write(model: tl.Model, file: TaskFile) -> None:
    """Write the input `text`, and the outputs `prediction`, `probabilities` and `ids`."""
    predictor = Predictor(model)
    alphabet, classes = predictor.alphabet, predictor.classes
    ids = (_byte_ids if alphabet.per_byte else _character_ids)(file, alphabet)
    if alphabet.collapse_space and not file.state:
        space = ids.equals(alphabet.ids().get(" ", alphabet.unknown))
        ids = ids[~(space & concatenate([[True], space])[:-1])]
    ids = ids.unless(ids.length().equals(0), "The text has no characters.").astype("int64")
    positions = predictor.one_hot_ids()
    inputs = ids if positions is None else ids[:, None].equals(positions)
    logits = file.network(model, {model.graph.inputs[0].name: inputs[None]})[0][0]
    blocks = [len(classes)] if classes else []
    logits = logits.reshape(0, *blocks, len(alphabet))

    if alphabet.per_byte:
        symbols = logits.constant(list(map(ord, alphabet.symbols)), "uint8")
    else:
        symbols = logits.constant(list(alphabet.symbols), object)
    allowed = np.where(np.arange(len(alphabet)) == alphabet.placeholder, -np.inf, 0)
    likeliest = symbols[(logits + allowed).argmax()]
    file.output("prediction", likeliest, ["steps", *blocks], "The likeliest next symbol.")
    file.output(
        "probabilities",
        logits.apply("Softmax").astype("float32"),
        ["steps", *blocks, len(alphabet)],
        "Of the next symbol, in the order of `alphabet` in the metadata.",
    )
    file.output("ids", ids, ["steps"], "The place in the alphabet of each symbol that was read.")
    file.metadata["alphabet"] = list(alphabet.symbols)
    if classes:
        file.metadata["classes"] = list(classes)


def _byte_ids(file: TaskFile, alphabet: Alphabet) -> Value:
    if alphabet.normalize or alphabet.lowercase:
        raise tl.UsageError(
            "--whole-task cannot write an alphabet of bytes that has normalize or lowercase, "
            "because those rules apply to characters. Turn them off in metadata['text']."
        )
    text, known = file.input("text", "uint8", "The bytes of the text.", "bytes"), alphabet.ids()
    return text.constant([known.get(chr(code), alphabet.unknown) for code in range(256)])[text]


def _character_ids(file: TaskFile, alphabet: Alphabet) -> Value:
    text = file.input("text", object, "One string for each character.", "characters")
    every, known = list(map(chr, range(1, _FOLDED_CODES))), alphabet.ids()
    folded = alphabet.folded("\0".join(every)).split("\0")  # Far faster than one at a time.
    table = {each: known[form] for each, form in zip(every, folded, strict=True) if form in known}
    kept = _without_marks_and_returns(text) if alphabet.normalize and not file.state else text
    ids = kept.look_up(known | table, alphabet.unknown)
    if unfoldable := _unfoldable(alphabet):
        ids = ids.unless(
            text.look_up(dict.fromkeys(unfoldable, 1), 0) > 0,
            "The file cannot fold a character of this text by itself. Compose its accents (NFC)"
            + (" and put it in lower case." if alphabet.lowercase else "."),
        )
    single = text.apply("RegexFullMatch", dtype=bool, pattern="(?s).")
    return ids.unless(~single, "Each string must be one character. Pass list(text).")


def _unfoldable(alphabet: Alphabet) -> list[str]:
    """Return the characters that the alphabet's rules may merge with a neighbour, or split."""
    found = set(_CONTEXTUAL_CAPITALS if alphabet.lowercase else "")
    if alphabet.normalize:
        found.update(map(chr, _ACCENTS))
        found.update(c for each in alphabet.symbols for c in unicodedata.normalize("NFD", each)[1:])
    return sorted(found.difference(alphabet.symbols))


def _without_marks_and_returns(text: Value) -> Value:
    """Drop byte order marks, and each run of CR that comes before an LF."""
    text = text[~text.equals("\ufeff")]
    others = ~text.equals("\r")
    following = concatenate([text[others].equals("\n"), [False]])[others.cumsum()[:-1]]
    return text[others | ~following]
