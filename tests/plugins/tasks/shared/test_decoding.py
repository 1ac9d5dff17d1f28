import pytest

import tapeloom as tl
from tapeloom_plugins.tasks.shared.decoding import decode


@pytest.mark.parametrize("word", ["café", "Málaga", "Größe", "£5", "€5", "5°", "ñ", "“a”", "l’eau"])
@pytest.mark.parametrize(
    "form", ["{}", "x,y\n{},1\n", "x,y\n{},1\n\x1a", "a,1\n" * 60_000 + "{}"], ids=len
)
def test_one_or_two_accents_are_western_wherever_they_stand(word, form):
    text = form.format(word)
    decoded = decode(text.encode("cp1252"), "a.csv")
    assert decoded.text == text and repr(word) in decoded.note
    assert decode(text.encode(), "a.csv") == (text, None, None)


@pytest.mark.parametrize("text", ["label,n\r\nnaïve,3\r\n", "word\nnaïve\n", "x,y\nNoël,1\n"])
def test_a_lone_diaeresis_is_not_baltic(text):
    assert decode(text.encode("cp1252"), "a.csv").text == text


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [("Новосибирск", "cp1251"), ("東京都の天気", "cp932"), ("北京市是中国的首都", "gbk")],
)
def test_another_script_is_read_with_a_note_that_quotes_it(cell, encoding):
    text = f"x,y\n{cell},1\n"
    decoded = decode(text.encode(encoding), "a.csv")
    assert decoded.text == text and f"line 2 has {cell!r}" in decoded.note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["é", "x,y\ncafé,1\n"])
def test_a_byte_order_mark_overrides_the_named_encoding(encoding, text):
    assert decode(text.encode(encoding), "a.csv", "cp1250").text == text


@pytest.mark.parametrize("text", ["%PDF-1.4 é", "\x1b[1mé", "# coding: cp1252\né", "GIF89a é"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_valid_utf8_is_utf8_whatever_it_says(text, mark):
    assert decode((mark + text).encode(), "a.txt").text == text


def test_damaged_utf8_is_refused_and_not_garbled():
    with pytest.raises(tl.UsageError, match="not valid utf-8: line 6"):
        decode("é,ü\n".encode() * 5 + b"\xe9,a\n", "a.csv")


def test_a_model_of_bytes_gets_them_as_they_are():
    assert decode(b"caf\xe9", "a.txt", keep_bytes=True).text == "caf\udce9"


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1250", "Łódź Kraków Gdańsk Wrocław Poznań Białystok Częstochowa Toruń"),
        ("cp1254", "İstanbul Şanlıurfa Eskişehir Muğla Çanakkale Kırşehir Diyarbakır"),
        ("cp1257", "Šiauliai Klaipėda Panevėžys Marijampolė Mažeikiai Kėdainiai Telšiai"),
        ("cp850", "München Köln Düsseldorf Nürnberg Lübeck Gießen Würzburg Saarbrücken"),
        ("mac-roman", "Orléans Besançon Nîmes Sète Béziers Angoulême Saint-Étienne"),
        ("koi8-r", "Москва Новосибирск Екатеринбург Казань Самара Омск"),
        ("cp866", "Москва Новосибирск Екатеринбург Казань Самара Омск"),
        ("euc_jp", "横浜市 大阪市 名古屋市 札幌市 福岡市 川崎市 神戸市 京都市"),
        ("euc_jp", "佐藤健一 鈴木花子 高橋直樹 田中陽子 伊藤大輔 渡辺裕子"),
        ("gbk", "王伟 李芳 张秀英 刘敏 陈静 杨丽 黄强 赵磊"),
        ("cp949", "김민준 이서연 박지훈 최영희 정철수 강수빈"),
        ("cp874", "กรุงเทพมหานคร เชียงใหม่ ขอนแก่น ภูเก็ต นครราชสีมา"),
    ],
)
def test_a_column_of_cities_shows_its_code_page(encoding, cities):
    text = "city,count\n" + "".join(f"{city},{len(city)}\n" for city in cities.split() * 4)
    assert decode(text.encode(encoding), "a.csv").text == text
