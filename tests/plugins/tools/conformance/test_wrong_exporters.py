"""An exporter is run, in either runtime, and compared with its layer."""

import pytest

import tapeloom as tl
from support.conformance import run_checks
from tapeloom import testing
from tapeloom_plugins.tools.conformance import export_checks

pytest.importorskip("onnx")


@pytest.fixture(autouse=True, params=["onnxruntime", "reference"])
def runtime(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(export_checks, "find_spec", lambda name: None)
    else:
        pytest.importorskip("onnxruntime")


class Double(tl.Layer):
    def forward(self, call):
        call.output[...] = 2 * call.input


class Doubling(tl.Activation):
    def forward(self, xp, x):
        return 2 * x


class RunningSum(tl.Layer):
    def output(self, x):
        if x.ndim != 3:
            raise tl.UsageError("expects a sequence.")
        return x

    def state(self, x):
        return {"total": (x.shape[0], x.shape[2])}

    def forward(self, call):
        start = call.state["total"][:, None] if call.state else 0
        call.output[...] = start + call.input.cumsum(axis=1)
        for total in call.next_state.values():
            total[...] = call.output[:, -1]


def refuse(node):
    raise tl.UsageError("cannot be exported with these settings.")


def at_one_size(node):
    doubled = node.add("Mul", node.input, 2)
    return node.add("Slice", doubled, node.integers(0), node.integers(5), node.integers(-2))


def running_sum(node, carries=True):
    total = node.add("CumSum", node.input, node.constant(1, "int64"))
    if node.state:
        carried = node.add(
            "Add", total, node.add("Unsqueeze", node.state["total"], node.integers(1))
        )
        last = node.constant(-1, "int64")
        node.next_state["total"] = node.add("Gather", carried if carries else total, last, axis=1)
        return carried
    return total


@pytest.mark.parametrize(
    ("exporter", "words"),
    [
        (lambda node: node.add("Mul", node.input, 3), "In the ONNX file"),
        (at_one_size, "'time': 8"),
        (lambda node: node.add("Twice", node.input), "not valid ONNX"),
        (lambda node: None, "needs its exporter to return"),
        (lambda node: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_exporter_is_found(register, exporter, words):
    register(layers={"Double": Double}, onnx_exporters={"Double": exporter})
    with pytest.raises(testing.ConformanceError, match=words):
        run_checks("export")


@pytest.mark.parametrize("exporter", [lambda node: node.add("Mul", node.input, 2), refuse])
def test_a_right_or_refusing_exporter_passes(register, exporter):
    register(layers={"Double": Double}, onnx_exporters={"Double": exporter})
    run_checks("export")


def test_an_activations_exporter_is_run(register):
    register(activations={"Doubling": Doubling}, onnx_exporters={"Doubling": lambda n: n.input})
    with pytest.raises(testing.ConformanceError, match="In the ONNX file"):
        run_checks("export")


def test_an_exporter_for_another_distributions_class_is_run(register):
    register(layers={"Double": Double})
    register("other", onnx_exporters={"local/Double": lambda node: node.input})
    with pytest.raises(testing.ConformanceError, match="In the ONNX file"):
        run_checks("export", "other")


def test_state_is_followed_from_chunk_to_chunk(register):
    register(layers={"Sum": RunningSum}, onnx_exporters={"Sum": running_sum})
    run_checks("export with state")
    register(layers={"Sum": RunningSum}, onnx_exporters={"Sum": lambda n: running_sum(n, False)})
    run_checks("export")
    with pytest.raises(testing.ConformanceError, match=r"after chunk 2, layer\.total"):
        run_checks("export with state")
