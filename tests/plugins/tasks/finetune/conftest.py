import numpy as np
import pytest

from support.finetuning import labelled_images, write_classifier


@pytest.fixture
def original(tmp_path):
    return write_classifier(tmp_path / "original.onnx")


@pytest.fixture
def data_file(tmp_path):
    images, labels = labelled_images()
    np.savez(tmp_path / "data.npz", image=images, target=labels)
    return tmp_path / "data.npz"
