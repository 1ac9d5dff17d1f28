"""Training in ONNX Runtime, beside a trainer. Importing this skips a test module without it."""

import numpy as np

import tapeloom as tl
from support.onnx_exports import onnx, runtime
from tapeloom.extend import take_snapshot
from tapeloom_plugins.formats.onnx.training import export_training


class File:
    """A training file, which keeps what each run gives for the next."""

    def __init__(self, trainer, graph="train_step", example=None):
        self.proto = export_training(take_snapshot(trainer), graph, example)
        onnx.checker.check_model(self.proto, full_check=True)
        assert [each.domain for each in self.proto.opset_import] == [""]
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = runtime.InferenceSession(self.proto.SerializeToString(), options)
        self.state = {}

    def run(self, batch, **others):
        feed = dict(batch.inputs) if isinstance(batch.inputs, dict) else {"x": batch.inputs}
        roles = {"target": batch.targets, "weights": batch.weights, "mask": batch.mask}
        for role, given in roles.items():
            if isinstance(given, dict):
                feed |= {f"{name}.{role}": array for name, array in given.items()}
            elif given is not None:
                feed[role] = given
        names = [output.name for output in self.session.get_outputs()]
        found = dict(zip(names, self.session.run(names, feed | self.state | others), strict=True))
        self.state = {k.removesuffix(".next"): v for k, v in found.items() if k.endswith(".next")}
        return found


def assert_gradients_match(trainer, *batches, example=None):
    file = File(trainer, "gradients", example)
    for batch in batches:
        file.state, (loss, gradients) = {}, trainer.gradients(batch)
        expected = {f"{name}::grad": array for name, array in gradients.items()}
        largest = max(abs(array).max() for array in expected.values())
        assert largest > 0
        expected |= {f"{name}.next": array for name, array in gradients.statistics.items()}
        found = file.run(batch)
        np.testing.assert_allclose(found.pop("loss"), loss, 1e-5, 1e-6)
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(
                found[name], array, 1e-4, 1e-5 * largest, err_msg=name, strict=True
            )


def assert_steps_match(trainer, batches, example=None):
    file, before = File(trainer, example=example), trainer.parameters.copied()
    for batch in batches:
        np.testing.assert_allclose(file.run(batch)["loss"], trainer.step(batch), 1e-4, 1e-6)
    for name, array in trainer.parameters.items():
        found = file.state.get(name, before[name])
        np.testing.assert_allclose(found, array, 1e-4, 1e-5, err_msg=name, strict=True)
    return file


def trainer_of(inputs, outputs, loss="mse", optimizer="adam", **options):
    return tl.Trainer(tl.Model(inputs, outputs, backend="numpy"), loss, optimizer, **options)
