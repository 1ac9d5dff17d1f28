"""Adapt the ONNX Model Zoo's digit classifier to scikit-learn's digits, without its training code.

    pip install 'tapeloom[onnx,sklearn]' onnxruntime
    python finetune_mnist.py mnist-8.onnx digits.onnx

The model learned from MNIST. These digits come from other writers and are only 8×8, so it gets
about 85% of them. ONNX Runtime scores both files on a quarter of the digits that training never
sees. The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tapeloom as tl


def digits() -> tuple[tl.Array, tl.Array]:
    """Return the digits framed as in MNIST, 20×20 inside 28×28, and their labels."""
    found = load_digits()
    enlarged = zoom(found.images / 16, (1, 2.5, 2.5), order=1, grid_mode=True, mode="nearest")
    return np.pad(enlarged, ((0, 0), (4, 4), (4, 4)))[:, None].astype("float32"), found.target


def accuracy(path: Path, images: tl.Array, labels: tl.Array) -> float:
    """Score a file with ONNX Runtime, one image at a time as its graph demands."""
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    guesses = [session.run(None, {name: image[None]})[0].argmax() for image in images]
    return float(np.mean(guesses == labels))


def run(original: Path, out: Path) -> tuple[float, float]:
    """Fine-tune `original` into `out`, and return the held-out accuracy of each."""
    images, labels = digits()
    images, held_images, labels, held_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )
    tl.tasks.finetune(original, (images, labels), "cross_entropy", lr=2e-3, max_epochs=10, out=out)
    return accuracy(original, held_images, held_labels), accuracy(out, held_images, held_labels)


def main() -> None:
    """Run the example on the files that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("original", type=Path, help="mnist-8.onnx")
    parser.add_argument("out", type=Path, nargs="?", default=Path("digits.onnx"))
    arguments = parser.parse_args()
    before, after = run(arguments.original, arguments.out)
    print(f"Held-out accuracy in ONNX Runtime: {before:.1%} before, {after:.1%} after.")


if __name__ == "__main__":
    main()
