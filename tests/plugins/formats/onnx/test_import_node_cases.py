"""ONNX's own node cases: as they are, with stored inputs, in older opsets, and differentiated."""

import collections
import functools
import math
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
# The first spell out log(sum(exp(x))) and expect digits that their own nodes round away. The
# second expect their author's rounding error, 1.9e-7, where the answer is 0. The third expect their
# author's random numbers.
UNREACHABLE = re.compile(
    r"test_logsoftmax_small_log_probability_.*_expanded|test_dft_inverse|test_bernoulli"
)
# These spell a large operator out in many simple nodes, and take long.
LONG = re.compile(r"test_(attention|linear_attention|causal_conv).*_expanded")
# Operators that become many nodes.
SLOW = re.compile(r"Attention|Resize|DFT|Trilu|Rotary|RMS|ReduceL|ReduceSumS|ArgMin|Hardmax|TopK")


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
        and not LONG.match(case.name)
        and {f"{n.domain}.{n.op_type}".lstrip(".") for n in case.model.graph.node} <= operators
        and {
            info.type.tensor_type.elem_type
            for info in (*case.model.graph.input, *case.model.graph.output)
        }
        <= TYPES
    ]


@pytest.fixture(scope="module")
def single(cases):
    """The cases of one node that are not refused, with a sample of the slowest operators'."""
    chosen = [c for c in cases if len(c.model.graph.node) == 1]
    chosen = [c for c in chosen if not documented_as_refused(c.name)]
    by_type = collections.defaultdict(list)
    for case in chosen:
        by_type[case.model.graph.node[0].op_type].append(case)
    return [
        case
        for kind, found in by_type.items()
        for case in found[:: math.ceil(len(found) / 3) if SLOW.match(kind) else 1]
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
            # Those of many nodes add nothing for a backend, and would compile much.
            nodes = case.model.graph.node
            wired = len(nodes) > 1 or SLOW.match(nodes[0].op_type)
            check(case, load(case.model, tmp_path, backend="numpy" if wired else None))
        except tl.TapeloomError:
            refused.append(case.name)
    assert len(cases) > 1000
    assert len(refused) <= 0.05 * len(cases)
    assert [name for name in refused if not documented_as_refused(name)] == []


def with_stored_inputs(case):
    """Return the model with initializers for all but its first input, as exporters write it."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for name, array in list(feed_of(case).items())[1:]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def test_cases_pass_with_their_inputs_stored(single, tmp_path):
    for case in single:
        check(case, load(with_stored_inputs(case), tmp_path))


@pytest.mark.parametrize("opset", [7, 12])
def test_cases_pass_in_older_opsets(single, tmp_path, opset):
    checked = 0
    for case in single[opset % 2 :: 2]:  # The two opsets share the cases, to save time.
        # The converter misses that Softmax's axis meant something else before opset 13.
        if "softmax" in case.name:
            continue
        try:
            older = onnx.version_converter.convert_version(with_stored_inputs(case), opset)
        except (RuntimeError, onnx.version_converter.ConvertError):
            continue
        check(case, load(older, tmp_path))
        checked += 1
    assert checked > 100


def test_cases_have_the_gradients_of_their_differences(single, tmp_path):
    checked, random = set(), np.random.default_rng(0)
    for case in single:
        nodes, feed = case.model.graph.node, feed_of(case)
        floats = [name for name, array in feed.items() if array.dtype.kind == "f" and array.size]
        if nodes[0].op_type in ("Range", "Cast", "Mod", "Floor", "Ceil") or not floats:
            continue
        proto = case.model
        if "crop" in case.name:  # The region is rounded to positions, and so has no gradient.
            proto, feed, floats = with_stored_inputs(case), {"X": feed["X"]}, ["X"]
        model = load(proto, tmp_path).clone(dtype="float64")
        outputs = predictions(model, feed).values()
        masked = nodes[0].op_type == "Attention" and not all(np.isfinite(a).all() for a in outputs)
        if masked or not any(array.dtype == "float64" for array in outputs):
            continue
        # New positive values, away from the ties, poles and infinities that the cases probe.
        for name in sorted({*floats} - model.graph.deciding_values()):
            values = np.linspace(random.uniform(0.2, 0.3), random.uniform(0.9, 1), feed[name].size)
            feed[name] = random.permutation(values).reshape(feed[name].shape)
        assert_gradients_match_differences(model, feed, probes=1)
        checked.add(nodes[0].op_type)
    assert len(checked) > 110
