"""`estimate` against closed forms and SciPy."""

import pickle

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import normal

optimize, stats = pytest.importorskip("scipy.optimize"), pytest.importorskip("scipy.stats")
estimate, close = tl.tasks.estimate, np.testing.assert_allclose
X = normal(40, 3, dtype="float64")
Y = X @ [1.0, -2.0, 0.5] + 0.3 * normal(40, seed=1) * (1 + abs(X[:, 0]))


def curve(function, features=None, backend="numpy", **firsts):
    """Return a model of `function(x, *parameters)`. A first value may come with its bounds."""
    x = tl.Input("x", ("batch", features or "time"))
    given = {k: v if isinstance(v, tuple) else (v, None) for k, v in firsts.items()}
    parameters = [tl.Parameter(np.shape(v), v, name=k, bounds=b) for k, (v, b) in given.items()]
    return tl.Model(x, function(x, *parameters), backend=backend)


def linear(**options):
    return curve(lambda x, w: x @ w, 3, **{"w": np.zeros(3)} | options)


def decay(backend):
    def run(x, rate, gain):
        return tl.scan(lambda s, now: (rate * s + gain * now,) * 2, 0.0, x)[1]

    return curve(run, None, backend, rate=(0.5, (-1, 1)), gain=1.0)


def decayed(x, rate, gain):
    return gain * np.convolve(x, rate ** np.arange(len(x)))[: len(x)]


def series(lengths):
    inputs = [normal(n, seed=at, dtype="float64") for at, n in enumerate(lengths)]
    noise = [0.1 * normal(n, seed=99 + at) for at, n in enumerate(lengths)]
    rates = np.linspace(0.2, 0.9, len(lengths))
    return inputs, [decayed(x, r, 2) + e for x, r, e in zip(inputs, rates, noise, strict=True)]


def test_least_squares_has_the_textbook_errors_and_leaves_the_model(backend):
    fit = estimate(model := linear(backend=backend), "mse", (X, Y))
    w, (squares,), *_ = np.linalg.lstsq(X, Y)
    covariance = squares / 37 * np.linalg.inv(X.T @ X)
    close(fit.parameters["w"], w, 1e-8)
    close(fit.covariance, covariance, 1e-8)
    close(fit.intervals(0.9)["w"], stats.t.interval(0.9, 37, w, np.diag(covariance) ** 0.5), 1e-7)
    close(fit.predict(X), X @ w, 1e-4)
    assert (fit.converged, fit.loss) == (True, pytest.approx(squares))
    assert not model.parameters["w"].any()


def test_the_sandwich_is_whites():
    fit, bread = estimate(linear(), "mse", (X, Y), sandwich=True), np.linalg.inv(X.T @ X)
    scores = X * (Y - X @ fit.parameters["w"])[:, None]
    close(fit.covariance, bread @ scores.T @ scores @ bread, 1e-7)


def test_weights_masks_and_masked_targets_count_as_in_training(backend):
    weights, kept = np.linspace(1, 3, 40), np.arange(40) % 5 > 0
    x, y = (a[kept] * np.sqrt(weights[kept]).reshape(-1, *[1] * (a.ndim - 1)) for a in (X, Y))
    expected, spoilt = estimate(linear(), "mse", (x, y)), np.where(kept[:, None], X, np.nan)
    for data in (
        tl.Batch(spoilt, np.where(kept, Y, np.nan), weights, kept),
        (X, np.ma.masked_invalid(np.where(kept, Y, np.nan)), weights),
    ):
        fit = estimate(linear(backend=backend), "mse", data)
        close(fit.parameters["w"], expected.parameters["w"], 1e-7)
        close(fit.covariance, expected.covariance, 1e-7)


def test_a_likelihood_has_the_inverse_hessian_as_its_covariance():
    fit = estimate(linear(), "binary_cross_entropy", (X, labels := 1.0 * (Y + 3 * X[::-1, 0] > 0)))
    p = 1 / (1 + np.exp(-X @ fit.parameters["w"]))
    close(X.T @ (p - labels), 0, atol=1e-6)
    close(fit.covariance, np.linalg.inv(X.T * p * (1 - p) @ X), 1e-8)


def test_a_loss_function_may_have_parameters_and_a_mask():
    sigma = tl.Parameter((), 5.0, name="sigma", bounds=(0, None))
    data = tl.Batch(X, np.where(np.arange(40) < 30, Y, np.nan), mask=np.arange(40) < 30)
    fit = estimate(linear(), lambda y, t: np.log(sigma) + ((y - t) / sigma) ** 2 / 2, data)
    expected = np.sqrt(np.linalg.lstsq(X[:30], Y[:30])[1][0] / 30)
    close(fit.parameters["sigma"], expected, 1e-7)
    close(fit.standard_errors["sigma"], expected / np.sqrt(60), 1e-6)


@pytest.mark.parametrize("loss", ["mse", lambda y, t: (y - t) ** 2])
@pytest.mark.parametrize("first", [0.0, 1.0])
def test_scales_may_differ_by_many_orders(loss, first):
    scales = np.array([1e-7, 1, 1e6])
    fit = estimate(linear(w=np.full(3, first)), loss, (X * scales, Y))
    close(fit.parameters["w"] * scales, np.linalg.lstsq(X, Y)[0], 1e-6)
    assert fit.converged


def test_a_step_that_overflows_is_shortened_and_a_perfect_fit_converges():
    x, model = (
        np.linspace(0, 300, 30)[None],
        curve(lambda x, a, k: a * np.exp(k * x), a=1.0, k=-0.1),
    )
    fit = estimate(model, "mse", (x, 3 * np.exp(0.02 * x)))
    close([fit.parameters["a"], fit.parameters["k"]], [3, 0.02], 1e-8)
    assert fit.converged


def test_a_parameter_at_a_bound_has_no_error():
    fit = estimate(linear(w=(np.zeros(3), (-1, 5))), "mse", (X, Y))
    rest = estimate(curve(lambda x, w: x @ w, 2, w=np.zeros(2)), "mse", (X[:, ::2], Y + X[:, 1]))
    assert fit.converged
    assert (fit.parameters["w"][1], fit.notes["w"][1]) == (-1, "at lower bound")
    close(fit.standard_errors["w"], np.insert(rest.standard_errors["w"], 1, np.nan), 1e-7)
    assert "at lower bound" in str(fit)


@pytest.mark.parametrize("loss", ["mse", lambda y, t: (y - t) ** 2])
@pytest.mark.parametrize("first", [0.0, 0.7])  # From 0, it starts on a saddle.
def test_what_the_data_cannot_determine_has_no_error(loss, first):
    def run(x, a, b, c, idle):
        return a * b * x[:, 0] + c * x[:, 1] + 0 * idle

    fit = estimate(curve(run, 3, a=first, b=first, c=0.0, idle=2.0), loss, (X, Y))
    plain = estimate(curve(lambda x, w: x @ w, 2, w=np.zeros(2)), loss, (X[:, :2], Y))
    assert (fit.converged, fit.parameters["idle"]) == (True, 2)
    assert {name for name, note in fit.notes.items() if note} == {"a", "b", "idle"}
    assert np.isnan(fit.standard_errors["a"])
    close([fit.loss, fit.standard_errors["c"]], [plain.loss, plain.standard_errors["w"][1]], 1e-5)


@pytest.mark.parametrize("function", [lambda x, a: x * a, lambda x, a: x + np.exp(-a)])
def test_a_loss_without_an_optimum_does_not_converge(function):
    fit = estimate(curve(function, a=1.0), "value", (np.ones((1, 2)), None), max_iterations=200)
    assert not fit.converged
    assert np.isnan(fit.standard_errors["a"])


def test_classes_that_a_line_separates_have_no_optimum():
    fit = estimate(linear(), "binary_cross_entropy", (X, 1.0 * (X[:, 0] > 0)))
    assert not fit.converged
    assert np.isnan(fit.standard_errors["w"]).all()


@pytest.mark.parametrize("group", [0, 1])
def test_a_group_without_events_has_no_optimum_but_the_rest_have_errors(group):
    x, counts = np.c_[np.ones(40), X[:, 0], np.arange(40) % 2], np.arange(40) % 7.0
    kept, poisson = x[:, 2] != group, lambda y, t: np.exp(y) - t * y
    fit = estimate(linear(), poisson, (x, counts * kept))
    rest = estimate(
        curve(lambda x, w: x @ w, 2, w=np.zeros(2)), poisson, (x[kept, :2], counts[kept])
    )
    assert (fit.status, fit.notes["w"][2]) == ("stalled", "undetermined")
    close(fit.standard_errors["w"][1], rest.standard_errors["w"][1], 1e-4)


@pytest.mark.parametrize(
    "function", [lambda x, v, k: v * x / (k + x), lambda x, v, k: v * (1 - np.exp(-k * x))]
)
def test_a_curve_that_never_saturates_has_no_optimum(function):
    x, model = np.linspace(0, 5, 20)[None], curve(function, v=(5.0, (0, None)), k=(1.0, (0, None)))
    assert not estimate(model, "mse", (x, x + 0.01 * x * x + 0.1 * np.sin(9 * x))).converged


def test_a_flat_ridge_that_meets_a_bound_is_no_asymptote():
    model = curve(lambda x, a, b: (a + b) * x, a=1.0, b=(0.1, (0, None)))
    assert estimate(
        model, "mse", (X.T, X.T[::-1] / 9 + X.T * [[-9], [0], [9]]), each=True
    ).converged.all()


def test_a_start_where_the_model_underflows_is_no_optimum():
    fit = estimate(curve(lambda x, a: np.exp(-((x - a) ** 2)), a=99.0), "mse", (X, np.exp(-X * X)))
    assert (fit.status, fit.notes["a"]) == ("stalled", "undetermined")


def test_a_root_leaves_zero():
    fit = estimate(curve(lambda x, v: np.sqrt(v) * x, v=(0.0, (0, None))), "mse", (X, 2 * X))
    close(fit.parameters["v"], 4)


def test_a_bound_at_which_the_slope_is_zero_is_reached():
    model = curve(lambda x, s: np.log(1 + s * s) + x * x / (1 + s * s), s=(0.3, (0, None)))
    fit = estimate(model, "value", (normal(20, 30) / 2, None), each=True)
    assert fit.converged.all()
    assert (fit.notes["s"] == "at lower bound").all()


def test_bounds_may_block_a_saddle():
    model = curve(lambda x, a, b: a * b * x, a=(0.0, (0, 1)), b=(0.0, (0, 1)))
    assert estimate(model, lambda y, t: (y - t) ** 2, (X, -X)).converged


def test_equal_logits_have_their_curvature():
    model, labels = curve(lambda x, a: 0 * x + a, a=0.0), np.arange(20.0)[None] % 2
    fit = estimate(model, lambda y, t: np.logaddexp(0, y) - t * y, (labels, labels))
    close(fit.standard_errors["a"], 5**-0.5)


def test_a_sandwich_of_one_item_gives_no_error():
    model = curve(lambda x, a: ((x - a) ** 2).sum(1), a=0.0)
    fit = estimate(model, "value", (Y[None], None), sandwich=True)
    assert (fit.converged, fit.notes["a"]) == (True, "undetermined")


def test_a_row_of_huge_numbers_does_not_end_the_others():
    x = np.linspace(0.5, 12, 10) * [[1], [1], [1e300], [-100]]
    model = curve(lambda x, a, k: a * np.exp(-k * x), a=(5.0, (0, None)), k=(0.5, (0, None)))
    y = 10 * np.exp(-0.2 * x[0]) * [[1], [1e199], [1], [1]] + normal(10)
    fit = estimate(model, "mae", (x, y), each=True)
    assert fit.converged[0]  # The pieces between its kinks are saddles.
    assert fit.loss[0] == estimate(model, "mae", (x[:1], y[:1]), each=True).loss[0]


def test_the_table_has_the_digits_that_the_error_needs():
    fit = estimate(
        curve(lambda x, a: 0 * x + a, a=0.0), "mse", (X, 2459000.125 + (X - X.mean()) / 9)
    )
    assert "2459000.125" in str(fit)


def test_a_median_is_an_optimum_at_a_kink():
    fit = estimate(curve(lambda x, a: 0 * x + a, a=3.0), "mae", (Y[None, :39], Y[None, :39]))
    close(fit.parameters["a"], np.median(Y[:39]), 1e-8)
    assert (fit.converged, fit.notes["a"]) == (True, "at a kink")


def test_among_kinks_a_fit_converges_only_at_the_optimum():
    rows = Y + normal(4, 40, seed=2)
    fit = estimate(curve(lambda x, w: 0 * x + X @ w, w=np.zeros(3)), "mae", (rows, rows), each=True)
    costs, sides = np.r_[0, 0, 0, np.ones(80)], np.c_[X, np.eye(40), -np.eye(40)]
    bounds = [(None, None)] * 3 + [(0, None)] * 80
    lowest = [optimize.linprog(costs, A_eq=sides, b_eq=y, bounds=bounds).fun for y in rows]
    close(fit.loss, lowest, 1e-7)
    assert fit.converged.all()
    assert (fit.notes["w"] == "at a kink").all()


def test_kinks_may_lie_far_closer_together_than_the_first_values_suggest():
    plain, tiny = (estimate(linear(), "mae", (X, Y * unit)) for unit in (1, 1e-8))
    close(tiny.loss, plain.loss * 1e-8, 1e-3)


def test_what_a_penalty_holds_at_zero_has_no_error():
    model = curve(lambda x, w: (w - x) ** 2 / 2 + abs(w), 3, w=np.ones(3))
    fit = estimate(model, "value", (np.array([[0.5, 3, -0.2]]), None))
    close(fit.parameters["w"], [0, 2, 0], atol=1e-6)
    close(fit.standard_errors["w"], [np.nan, 1, np.nan])
    assert (fit.converged, fit.notes["w"].tolist()) == (True, ["at a kink", "", "at a kink"])


def test_a_jump_holds_one_parameter_but_proves_nothing_of_two():
    def cliff(tilt):
        def run(x, a, b):
            return (a - x) ** 2 + (b - 2 * x) ** 2 + np.where(a + tilt * b > 0.5, 9, 0)

        return estimate(curve(run, a=0.0, b=0.0), "value", (np.ones((1, 1)), None))

    assert (cliff(0).converged, cliff(0).notes["a"]) == (True, "at a kink")
    close([cliff(0).parameters["a"], cliff(0).parameters["b"]], [0.5, 2], 1e-5)
    assert cliff(1).status == "stalled"  # The optimum is at (-0.25, 0.75), along the edge.


def test_restarts_follow_from_the_seed_and_find_a_lower_optimum():
    x = np.linspace(0, 6, 50)[None]
    model, data = curve(lambda x, f: np.sin(f * x), f=(0.3, (0.1, 4))), (x, np.sin(3 * x))
    fits = [estimate(model, "mse", data, restarts=count) for count in (0, 12, 12)]
    assert fits[0].loss > 1
    assert fits[1].parameters["f"] == fits[2].parameters["f"] == pytest.approx(3)


def test_many_parameters_go_to_scipy_and_keep_their_errors():
    x = normal(400, 120, dtype="float64")
    y = x.sum(1) + normal(400, seed=1)
    fit = estimate(curve(lambda x, w: x @ w, 120, w=np.zeros(120)), "mse", (x, y))
    w, (squares,), *_ = np.linalg.lstsq(x, y)
    close(fit.parameters["w"], w, 1e-5)
    close(fit.covariance, squares / 280 * np.linalg.inv(x.T @ x), 1e-6, 1e-12)
    assert "and 80 more" in str(fit)


def test_many_parameters_may_differ_in_scale():
    x, scales = normal(400, 110, dtype="float64"), np.logspace(-3, 3, 110)
    y = x.sum(1) + normal(400, seed=1)
    fit = estimate(curve(lambda x, w: x @ w, 110, w=np.zeros(110)), "mse", (x * scales, y))
    close(fit.parameters["w"] * scales, np.linalg.lstsq(x, y)[0], 1e-5)


def test_ragged_rows_fit_together_as_in_scipy(backend):
    inputs, targets = series([12, 20, 12, 7])

    def residuals(p):
        return np.concatenate([decayed(x, *p) - y for x, y in zip(inputs, targets, strict=True)])

    expected = optimize.least_squares(residuals, [0.5, 1], "3-point", xtol=1e-14, ftol=1e-14)
    fit = estimate(decay(backend), "mse", (inputs, targets))
    close([fit.parameters["rate"], fit.parameters["gain"]], expected.x, 1e-6)
    covariance = 2 * expected.cost / 49 * np.linalg.inv(expected.jac.T @ expected.jac)
    close(sorted(np.diag(fit.covariance)), sorted(np.diag(covariance)), 1e-5)


def test_rows_that_meet_in_the_model_are_not_run_apart(backend):
    def run(x, gain):
        return tl.scan(lambda s, now: (s / 2 + gain * now,) * 2, 0.0, x - x.mean(0))[1]

    x = normal(6, 9, dtype="float64")
    y = np.array([decayed(row, 0.5, 3) for row in x - x.mean(0)])
    close(estimate(curve(run, None, backend, gain=1.0), "mse", (x, y)).parameters["gain"], 3)


def test_each_row_is_what_it_would_be_alone_whatever_the_others_do(backend):
    inputs, targets = series([12, 20, 12, 7, 12, 20])
    inputs[2][3] = np.nan
    (model := decay(backend)).seed = 5
    fit = estimate(model, "mse", (inputs, targets), each=True)
    assert fit[0].model.seed == 5
    assert fit.status.tolist() == ["converged"] * 2 + ["failed"] + ["converged"] * 3
    assert np.isnan([fit.loss[2], fit.parameters["rate"][2], fit.standard_errors["gain"][2]]).all()
    for row in (0, 3, 5):
        alone = estimate(model, "mse", (inputs[row][None], targets[row][None]))
        close(fit.parameters["rate"][row], alone.parameters["rate"], 1e-7)
        close(fit[row].covariance, alone.covariance, 1e-6)
        close(fit.predict(inputs)[row], alone.predict(inputs[row][None])[0], 1e-4, 1e-5)
    assert "5 converged, 1 failed" in str(fit)


def test_each_subject_gets_a_gru_of_its_own(backend):
    x, data = tl.Input("x", ("batch", "time", 1)), normal(3, 15, 1, dtype="float64")
    y = tl.layers.Dense(1)(tl.layers.GRU(1, return_sequences=True)(x))
    model, targets = tl.Model(x, y, backend=backend, dtype="float64"), np.tanh(data.cumsum(1))
    fit = estimate(model, "mse", (data, targets), each=True, max_iterations=25)
    close(fit.loss, ((fit.predict(data) - targets) ** 2).sum((1, 2)), 1e-6)
    alone = estimate(model, "mse", (data[1:2], targets[1:2]), each=True, max_iterations=25)
    close(alone.loss[0], fit.loss[1], 1e-9)
    assert fit.loss[1] < ((model.predict(data) - targets)[1] ** 2).sum()


@attrs.frozen
class ByHand(tl.Layer):
    def output(self, x):
        return x

    def forward(self, call):
        call.output[...] = stats.norm.cdf(call.input)

    def backward(self, call):
        call.input_gradient[...] = call.output_gradient * stats.norm.pdf(call.input)


@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_a_model_that_cannot_be_traced_runs_on_the_tape(loss):
    special = pytest.importorskip("scipy.special")
    x = normal(3, 30, dtype="float64")
    data = x, stats.norm.cdf(2 * x - 1) + 0.1 * normal(3, 30, seed=1), np.arange(90).reshape(3, 30)
    functions = ByHand(), lambda z: (1 + special.erf(z / np.sqrt(2))) / 2
    taped, traced = (curve(lambda x, a, b, f=f: f(a * x + b), a=1.0, b=0.0) for f in functions)
    for options in ({"each": True}, {"sandwich": True}):
        found, expected = (estimate(model, loss, data, **options) for model in (taped, traced))
        close(found.parameters["a"], expected.parameters["a"], 1e-6)
        close(found.covariance, expected.covariance, 1e-5)


def test_padding_beyond_lengths_does_not_count(backend):
    x, n = tl.Input("x", ("batch", "time")), tl.Input("n", ("batch",), "int64")
    rate, gain = tl.Parameter((), 0.5, name="rate"), tl.Parameter((), 1.0, name="gain")
    y = tl.scan(lambda s, now: (rate * s + gain * now,) * 2, 0.0, x, lengths=n)[1]
    rows, model = series(lengths := [9, 14, 6]), tl.Model([x, n], y, backend=backend)
    inputs, targets = ([np.append(r, [np.nan] * (14 - len(r))) for r in each] for each in rows)
    fit = estimate(model, "mse", ({"x": inputs, "n": lengths}, targets))
    close(fit.covariance, estimate(decay("numpy"), "mse", rows).covariance, 1e-6)
    with pytest.raises(tl.UsageError, match="lengths from 0 to 14"):
        estimate(model, "mse", ({"x": inputs, "n": [9, 15, 6]}, targets))


@pytest.mark.parametrize("each", [False, True])
def test_a_result_is_saved_pickled_and_shown(each, tmp_path):
    data = X.T, X.T * 2 + Y
    fit = estimate(curve(lambda x, a: a * x, **{"<a>": 1.0}), "mse", data, each=each)
    fit.save(tmp_path / "fit.tape")
    for copy in (tl.tasks.Estimate.load(tmp_path / "fit.tape"), pickle.loads(pickle.dumps(fit))):
        assert str(copy) == str(fit)
        np.testing.assert_array_equal(copy.predict(X.T), fit.predict(X.T))
    assert "&lt;a&gt;" in fit._repr_html_()


class StopsLater:
    """An event that is set once a folder holds a file."""

    def __init__(self, folder):
        self.is_set = lambda: any(folder.glob("*.npz"))


def test_cancelled_work_resumes_to_the_same_result(tmp_path, capsys):
    x = normal(100, 8, dtype="float64")
    given = curve(lambda x, a: np.exp(a * x), a=0.0), "mse", (x, np.exp(x / 2) + x[::-1] / 9)
    cancel, bar = tl.callbacks.Cancellation(StopsLater(tmp_path)), tl.callbacks.ProgressBar()
    first = estimate(*given, each=True, checkpoints=tmp_path, callbacks=[cancel])
    assert first.status.tolist() == ["converged"] * 64 + ["cancelled"] * 36
    assert not capsys.readouterr().err
    resumed = estimate(*given, each=True, checkpoints=tmp_path, callbacks=[bar])
    assert "64/100" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed.covariance, estimate(*given, each=True).covariance)
    with pytest.raises(tl.UsageError, match="other data"):
        estimate(*given[:2], (x, x), each=True, checkpoints=tmp_path)


def test_a_folder_tells_one_loss_function_from_another(tmp_path):
    def fit(factor):
        return estimate(linear(), lambda y, t: factor * (y - t) ** 2, (X, Y), checkpoints=tmp_path)

    assert fit(3).loss == fit(3).loss
    with pytest.raises(tl.UsageError, match="other model or loss"):
        fit(4)


def test_mistakes_are_explained():
    with pytest.raises(tl.NonFiniteError, match="at the start"):
        estimate(linear(), "mse", (X, Y * np.nan))
    with pytest.raises(tl.UsageError, match="expects targets of shape"):
        estimate(linear(), "mse", (X, X))
    with pytest.raises(tl.UsageError, match="0 or more"):
        estimate(linear(), "mse", (X, Y, -np.ones(40)))
    (model := linear(w=(np.zeros(3), (0, 1)))).parameters["w"] = 2
    with pytest.raises(tl.UsageError, match="outside its bounds"):
        estimate(model, "mse", (X, Y))


def test_the_plain_function_drives_scipy_and_has_exact_derivatives(backend):
    inputs, targets = series([12, 12])
    f = tl.tasks.LossFunction(decay(backend), "mse", (inputs, targets))
    found = optimize.minimize(f, f.start, jac=True, bounds=f.bounds, tol=1e-13)
    close(
        f.unpack(found.x)["rate"],
        estimate(decay(backend), "mse", (inputs, targets)).parameters["rate"],
        1e-5,
    )
    hessian = optimize.approx_fprime(f.start, lambda v: f(v)[1])
    close(f.hessian(f.start), hessian, 1e-5)
    close(f.hessian_product(f.start, [2, -1]), f.hessian(f.start) @ [2, -1], 1e-12)
    close(f.jacobian(f.start)[:12, f.names.index("gain")], decayed(inputs[0], 0.5, 1), 1e-12)


def test_threads_change_nothing():
    x, fits = tl.Input("x", ("batch", 8)), []
    inputs, y = normal(300, 8), np.exp(tl.Parameter((), 0.0, name="a") * x)
    for threads in (1, 2):
        fits.append(
            estimate(tl.Model(x, y, threads=threads), "mse", (inputs, inputs**2), each=True)
        )
    np.testing.assert_array_equal(fits[0].parameters["a"], fits[1].parameters["a"])


def test_a_penalty_on_the_slope_has_its_exact_gradient():
    f = tl.tasks.LossFunction(
        curve(lambda x, w, p: np.tanh(w * (p + x)), w=0.75, p=0.5),
        "value",
        (np.zeros((1, 1)), None),
    )
    slope = f(f.start)[1] * (np.array(f.names) == "p")
    y, found = np.tanh(0.375), f.unpack(2 * f.hessian_product(f.start, slope))["w"]
    close(found, 2 * 0.75 * (1 - y * y) ** 2 * (1 - 2 * 0.375 * y), 1e-14)  # Of (w·(1 - y²))².


def test_an_activations_own_slope_has_a_slope_too():
    f = tl.tasks.LossFunction(
        curve(lambda x, w: tl.layers.Activation("softplus")(w * x), w=0.5), "value", (X, None)
    )
    p = 1 / (1 + np.exp(-X / 2))
    close(f.hessian(f.start), [[(X * X * p * (1 - p)).sum()]], 1e-13)
