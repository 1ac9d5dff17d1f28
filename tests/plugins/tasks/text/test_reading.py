import codecs
import unicodedata

import pytest

import tapeloom as tl
from tapeloom_plugins.tasks.text.alphabet import Alphabet
from tapeloom_plugins.tasks.text.reading import read_text, read_texts

CLEAN = "Kia ora, tēnā koe.\nUn café à 3 €, naïve 🙂\n\nThe end.\n"
ALPHABET = Alphabet.discover(CLEAN, limit=100)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *((mark, e) for mark in ("", "\ufeff") for e in ("utf-8", "utf-16-le", "utf-16-be")),
        *(("\ufeff", e) for e in ("utf-32-le", "utf-32-be")),
    ],
)
def test_every_spelling_gives_the_clean_text(form, line_end, mark, encoding, tmp_path):
    spelled = mark + unicodedata.normalize(form, CLEAN).replace("\n", line_end)
    (tmp_path / "a.txt").write_bytes(spelled.encode(encoding))
    text = read_text(tmp_path / "a.txt")
    assert Alphabet.discover(text, limit=100) == ALPHABET
    assert ALPHABET.decode(ALPHABET.encode(text)[0].tolist()) == CLEAN


def test_real_composed_and_decomposed_files_agree(shared_data):
    texts = [read_text(shared_data / f"text/Wai1874NgaM-{form}.txt") for form in ("nfc", "nfd")]
    alphabet = Alphabet.discover(texts[1], limit=200)
    assert texts[0] != texts[1] and "ā" in alphabet.symbols and "\r" not in alphabet.symbols
    assert alphabet.encode(texts[0])[0].tolist() == alphabet.encode(texts[1])[0].tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (codecs.BOM_UTF8 + b"one\ncaf\xe9", "line 2 has the byte 0xE9.*--encoding"),
        (b"PK\x03\x04\0\0\0\0\x08\0", "not plain text"),
        (codecs.BOM_UTF16_LE + b"a\0b", "not valid utf-16"),
        (codecs.BOM_UTF8, "is empty"),
        (b"", "is empty"),
    ],
)
def test_what_is_not_known_text_is_refused(data, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(tl.FileError, match=message):
        read_text(tmp_path / "a.txt")


def test_a_code_page_is_read_with_a_note(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("one\ncafé au lait".encode("cp1252"))
    assert read_text(tmp_path / "a.txt") == "one\ncafé au lait"
    assert "line 2 has 'café au lait'" in caplog.text


def test_files_are_joined_by_lines_and_a_mark_overrides_the_named_encoding(tmp_path):
    (tmp_path / "a").write_bytes("café".encode("cp1252"))
    (tmp_path / "b").write_bytes("thé\n".encode("utf-16"))
    assert read_texts([tmp_path / name for name in "aba"], "cp1252") == "café\nthé\ncafé"
    with pytest.raises(tl.UsageError, match="not a text encoding"):
        read_text(tmp_path / "a", "klingon")


def test_rare_and_unseen_characters_become_the_placeholder():
    alphabet = Alphabet.discover("aaabbc", limit=3)
    ids, unseen = alphabet.encode("abc🙂")
    assert (alphabet.symbols, ids.tolist(), unseen) == ("\ufffdab", [1, 2, 0, 0], 2)


def test_unseen_white_space_counts_as_a_space():
    assert ALPHABET.decode(ALPHABET.encode("a\u00a0e\t\n")[0].tolist()) == "a e \n"


def test_folding_capitals_and_white_space():
    alphabet = Alphabet.discover("Élan\nvital", limit=99, lowercase=True, collapse_space=True)
    ids, unseen = alphabet.encode("\n ÉLAN \t\u00a0\r\nVital ")
    assert (alphabet.decode(ids.tolist()), unseen) == ("élan vital ", 0)


def test_characters_outside_the_alphabet_are_told(caplog):
    recipe = tl.tasks.TextRecipe(units=2, max_symbols=3)
    model = tl.tasks.TextModel.train("aaabbc" * 9, recipe=recipe, max_steps=0, backend="numpy")
    model.sample(1, prompt="axy")
    assert "9 in all" in caplog.messages[0] and "2 in all" in caplog.messages[1]
