import tapeloom as tl
from support import chain


def test_a_history_is_a_table():
    history = tl.History([{"step": 1, "loss": 0.123456789}, {"step": 20, "<b>": 2.0}])
    assert str(history) == "step  loss     <b>\n1     0.12346\n20             2"
    assert history.column("loss") == [0.123456789] and str(tl.History()) == ""
    assert history._repr_html_().count("<tr>") == 3 and "<b>" not in history._repr_html_()


def test_a_long_history_shows_its_ends():
    lines = str(tl.History({"step": step} for step in range(1000))).split()
    assert lines == ["step", *map(str, range(10)), "...", *map(str, range(990, 1000))]


def test_a_model_shows_its_nodes_in_a_notebook():
    shown = chain(("batch", 3), tl.layers.Dense(5), backend="numpy")._repr_html_()
    assert "(batch, 5)" in shown and "20 parameters" in shown
