"""ONNX's own node cases: as they are, with stored inputs, in older opsets, and differentiated."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences
from support.onnx_files import onnx, predictions
from tapeloom.extend import registry

PAGE = Path(__file__).parents[4] / "docs" / "onnx.md"
TYPES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "INT32", "INT64", "BOOL")}
# These spell out log(sum(exp(x))) and expect digits that their own nodes round away.
UNREACHABLE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded")


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    operators = {"Constant", *(entry.name for entry in registry.entries("onnx_operators"))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    return [
        case
        for case in found
        if not UNREACHABLE.match(case.name)
        and {node.op_type for node in case.model.graph.node} <= operators
        and {
            info.type.tensor_type.elem_type
            for info in (*case.model.graph.input, *case.model.graph.output)
        }
        <= TYPES
    ]


def feed_of(case):
    names = [info.name for info in case.model.graph.input]
    return dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))


def load(proto, folder, backend="numpy"):
    onnx.save(proto, folder / "case.onnx")
    return tl.load(folder / "case.onnx", backend=backend)


def check(case, model):
    feed = feed_of(case)
    found = predictions(model, {source.name: feed[source.name] for source in model.graph.inputs})
    for array, expected in zip(found.values(), case.data_sets[0][1], strict=True):
        np.testing.assert_allclose(
            array, as_array(expected), case.rtol, case.atol, err_msg=case.name, strict=True
        )


@functools.cache
def documented_as_refused(name):
    patterns = re.findall(r"`(test_[\w*]+)`", PAGE.read_text("utf-8").split("### Refused")[1])
    return any(re.fullmatch(pattern.replace("*", ".*"), name) for pattern in patterns)


def test_each_case_passes_or_is_a_documented_refusal(cases, tmp_path):
    refused = []
    for case in cases:
        try:
            check(case, load(case.model, tmp_path, backend=None))
        except tl.TapeloomError:
            refused.append(case.name)
    assert len(cases) > 500
    assert len(refused) <= 0.05 * len(cases)
    assert [name for name in refused if not documented_as_refused(name)] == []


def with_stored_inputs(case):
    """Return the model with initializers for all but its first input, as exporters write it."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for name, array in list(feed_of(case).items())[1:]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def test_cases_pass_with_their_inputs_stored(cases, tmp_path):
    for case in cases:
        if len(case.model.graph.node) == 1 and not documented_as_refused(case.name):
            check(case, load(with_stored_inputs(case), tmp_path))


@pytest.mark.parametrize("opset", [7, 12])
def test_cases_pass_in_older_opsets(cases, tmp_path, opset):
    checked = 0
    for case in cases:
        # The converter misses that Softmax's axis meant something else before opset 13.
        unsuited = len(case.model.graph.node) > 1 or "softmax" in case.name
        if unsuited or documented_as_refused(case.name):
            continue
        try:
            older = onnx.version_converter.convert_version(with_stored_inputs(case), opset)
        except (RuntimeError, onnx.version_converter.ConvertError):
            continue
        check(case, load(older, tmp_path))
        checked += 1
    assert checked > 100


def test_cases_have_the_gradients_of_their_differences(cases, tmp_path):
    checked, random = set(), np.random.default_rng(0)
    for case in cases:
        nodes, feed = case.model.graph.node, feed_of(case)
        skipped = len(nodes) > 1 or nodes[0].op_type in ("Range", "Cast", "Mod")
        floats = [name for name, array in feed.items() if array.dtype == "float32" and array.size]
        if skipped or not floats or documented_as_refused(case.name):
            continue
        model = load(case.model, tmp_path).clone(dtype="float64")
        smooth = all(node.layer.differentiable for node in model.graph.nodes)
        if not smooth or any(a.dtype != "float64" for a in predictions(model, feed).values()):
            continue
        # New positive values, away from the ties, poles and infinities that the cases probe.
        for name in floats:
            values = np.linspace(random.uniform(0.2, 0.3), random.uniform(0.9, 1), feed[name].size)
            feed[name] = random.permutation(values).reshape(feed[name].shape)
        assert_gradients_match_differences(model, feed, probes=1)
        checked.add(nodes[0].op_type)
    assert len(checked) > 55
