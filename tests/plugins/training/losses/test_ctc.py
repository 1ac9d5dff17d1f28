import collections
import itertools

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import assert_close, loss_and_gradient

LABELS = np.array([[1, 1, 2, 3], [2, -1, -1, -1], [-1, -1, -1, -1], [3, 2, 3, -1]])
FRAMES = np.array([9, 1, 4, 3])
MASK = np.arange(9) < FRAMES[:, None]


def spellings(logits, blank):
    """Return the probability of every list of labels, by adding up all alignments."""
    shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    found = collections.Counter()
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        found[labels] += shares[range(len(path)), path].prod()
    return found


@pytest.mark.parametrize("blank", [0, 4])
@pytest.mark.parametrize("size", [1, 300])
def test_the_loss_and_gradient_are_pytorchs(blank, size, backend, torch):
    logits, weights = size * normal(4, 9, 5, dtype="float64"), np.array([1, 2, 0.5, 3])
    theirs = torch.tensor(logits, requires_grad=True)
    given = map(torch.tensor, (LABELS.clip(1), FRAMES, (LABELS >= 0).sum(1)))
    rows = torch.nn.functional.ctc_loss(
        theirs.log_softmax(-1).transpose(0, 1), *given, blank=blank, reduction="none"
    )
    expected = rows @ torch.tensor(weights / weights.sum())
    expected.backward()
    logits[~MASK] = np.nan
    value, gradient = loss_and_gradient(
        tl.losses.CTC(blank), logits, LABELS, backend, weights=weights, mask=MASK
    )
    assert value == pytest.approx(expected.item(), rel=1e-10)
    np.testing.assert_allclose(gradient, theirs.grad.numpy(), atol=1e-10)


@pytest.mark.parametrize("labels", [(), (2,), (1, 1), (1, 2, 1, 2)])
def test_the_loss_is_the_sum_over_alignments_of_the_real_frames(labels, backend):
    logits, mask = normal(1, 6, 3, dtype="float64"), np.array([[0, 1, 1, 0, 1, 1]], bool)
    value, _ = loss_and_gradient("ctc", logits, np.array([labels], int), backend, mask=mask)
    assert value == pytest.approx(-np.log(spellings(logits[mask], 0)[labels]))


def test_float32_keeps_its_digits_over_many_frames(backend):
    logits, labels = normal(1, 2000, 5), np.random.default_rng(0).integers(1, 5, (1, 60))
    single, double = (
        loss_and_gradient("ctc", logits.astype(dtype), labels, backend)[1] for dtype in "fd"
    )
    np.testing.assert_allclose(single, double, atol=1e-4)


@pytest.mark.parametrize("how", [{"weights": [1, 0]}, {"mask": [1, 0]}, {"mask": [[1, 1], [0, 0]]}])
def test_a_row_that_is_left_out_may_hold_anything(how, backend):
    logits, labels = normal(2, 2, 3, dtype="float64"), np.array([[1, 2], [9, 9]])
    logits[1] = np.nan
    value, gradient = loss_and_gradient("ctc", logits, labels, backend, **how)
    expected, alone = loss_and_gradient("ctc", logits[:1], labels[:1], backend)
    assert value == pytest.approx(expected)
    assert_close(gradient, np.concatenate([alone, 0 * alone]))


@pytest.mark.parametrize(
    ("labels", "weighting", "message"),
    [
        ([1, 1, 2], {}, "no alignment for row 1: its labels need 4 frames.* has 3"),
        ([1, 2, -1], {"mask": [[1, 1, 1], [1, 0, 0]]}, "row 1: its labels need 2 frames"),
        ([1, 0, 0], {}, "row 1 has 0. Pad with -1"),
        ([1, 4, -1], {}, "row 1 has 4"),
        ([1, -100, -100], {}, "row 1 has -100"),
        ([1, -1, 2], {}, "row 1 has a label after -1"),
        ([3, -1, -1], {}, "row 1: each meets a logit of -inf"),
        ([1.5, 2, 1], {}, "integer targets"),
        ([1, 2, 1], {"mask": np.ones((2, 2))}, r"mask of the frames, of shape \(2, 3\)"),
        ([1, 2, 1], {"mask": np.full((2, 3), 0.5)}, "0s and 1s"),
    ],
)
def test_bad_rows_are_named(labels, weighting, message, backend):
    logits = normal(2, 3, 4)
    logits[..., 3] = -np.inf
    with pytest.raises(tl.UsageError, match=message):
        loss_and_gradient("ctc", logits, np.array([[1, -1, -1], labels]), backend, **weighting)


@pytest.mark.parametrize("form", [np.array, list])
def test_fit_names_the_row_of_the_data_and_not_of_the_shuffled_batch(form):
    labels = np.tile([1, 2], (100, 1))
    labels[77] = 1
    trainer = tl.Trainer(chain(("batch", "time", 3), tl.layers.Dense(3), backend="numpy"), "ctc")
    with pytest.raises(tl.UsageError, match="no alignment for row 77:"):
        trainer.fit((form(normal(100, 2, 3)), form(labels)), max_epochs=1)


def test_greedy_decoding_merges_repeats_and_drops_blanks():
    logits = np.eye(3)[[[1, 1, 0, 1, 2, 2], [0, 0, 2, 1, 1, 1]]]
    assert tl.losses.CTC().decode(logits) == [[1, 1, 2], [2, 1]]
    assert tl.losses.CTC(2).decode([logits[0, :3], logits[1, :0]]) == [[1, 0], []]
    assert tl.losses.CTC().decode(logits, np.arange(6) < [[6], [3]]) == [[1, 1, 2], [2]]


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_the_likeliest_labels(blank):
    logits, ctc = normal(20, 5, 3, dtype="float64"), tl.losses.CTC(blank)
    expected = [list(spellings(row, blank).most_common(1)[0][0]) for row in logits]
    assert ctc.decode(logits, beam=64) == expected != ctc.decode(logits)
    assert ctc.decode(50 * logits, beam=2) == ctc.decode(logits)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (np.ones((4, 3)), {}, "single sequence in a list"),
        (np.ones((1, 4, 3)), {"beam": 0}, "beam of 1 or more"),
        (np.ones((1, 4, 3)), {"mask": [4]}, "a mask of shape"),
        (np.full((1, 4, 3), np.nan), {}, "in row 0"),
    ],
)
def test_decoding_refuses_what_it_cannot_read(logits, options, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.losses.CTC().decode(logits, **options)
