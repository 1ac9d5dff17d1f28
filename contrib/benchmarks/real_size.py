"""Fine-tune the last block of ResNet-18 and of MiniLM from ONNX files, beside PyTorch.

The weights come from Hugging Face, about 230 MB on the first run. Each contender has a process of
its own and one thread, and they take turns. Peak memory includes loading, and needs Linux.
The run fails if an output differs from ONNX Runtime's, before training or after write-back, or
if the losses differ from PyTorch's or do not fall.
"""

import argparse
import contextlib
import functools
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import workers

LEARNING_RATE = 1e-5
TOLERANCE = 1e-4


class Case(NamedTuple):
    """A published model, and its last block as PyTorch's modules and as a plan's patterns."""

    name: str
    weights: str
    onnx: str | None
    modules: tuple[str, ...]
    patterns: tuple[str, ...]
    loss: str


CASES = {
    case.name: case
    for case in (
        Case(
            "resnet18",
            "timm/resnet18.a1_in1k",
            None,
            ("layer4.1", "fc"),
            ("layer4.1", "fc"),
            "cross_entropy",
        ),
        Case(
            "minilm",
            "sentence-transformers/all-MiniLM-L6-v2",
            "Xenova/all-MiniLM-L6-v2",
            ("encoder.layer.5",),
            ("/encoder/layer.5/*",),
            "mse",
        ),
    )
}
_prepared: dict[str, Any] = {}


def batch(case: Case, rows: int, tokens: int = 128) -> tuple[dict[str, Any], Any]:
    """Return random inputs and targets. Some of the sentences end in padding."""
    random = np.random.default_rng(0)
    if case.name == "resnet18":
        images = random.standard_normal((rows, 3, 224, 224), "float32")
        return {"image": images}, random.integers(1000, size=rows)
    mask = np.arange(tokens) < random.integers(tokens // 2, tokens + 1, (rows, 1))
    inputs = {
        "input_ids": random.integers(1000, 30000, mask.shape) * mask,
        "attention_mask": mask.astype("int64"),
        "token_type_ids": np.zeros(mask.shape, "int64"),
    }
    return inputs, 0.3 * random.standard_normal((rows, tokens, 384), "float32")


def fetch(case: Case, folder: Path) -> tuple[Path, Path]:
    """Return the paths of PyTorch's weights and of the ONNX file."""
    import real_size_peers
    from huggingface_hub import hf_hub_download

    weights = Path(hf_hub_download(case.weights, "model.safetensors"))
    if case.onnx:
        return weights, Path(hf_hub_download(case.onnx, "onnx/model.onnx"))
    real_size_peers.export(case.name, weights, folder / "original.onnx")
    return weights, folder / "original.onnx"


def prepare(contender: str, case: Case, weights: Path, original: Path, rows: int) -> None:
    """Set a contender up in this process, importing nothing that only the others need."""
    if contender == "pytorch":
        import real_size_peers

        step = real_size_peers.prepare(case.name, weights, case.modules, case.loss, LEARNING_RATE)
    else:
        import tapeloom as tl

        model = _prepared["model"] = tl.load(original, backend=contender, threads=1)
        optimizer, plan = tl.optimizers.Adam(LEARNING_RATE), tl.Plan(train_only=case.patterns)
        step = tl.Trainer(model, case.loss, optimizer, plan=plan).step
    _prepared["step"] = functools.partial(step, *batch(case, rows))


def timed_step() -> tuple[float, float, float]:
    """Take a step, and return its loss, its seconds and the process's peak MiB."""
    start = time.perf_counter()
    loss = _prepared["step"]()
    seconds = time.perf_counter() - start
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return loss, seconds, int(peak) / 1024


def differences(case: Case, original: Path, out: Path) -> list[float]:
    """Return the largest gaps to ONNX Runtime: on the original, and on the written-back file."""
    import onnxruntime

    import tapeloom as tl

    trained, inputs, gaps = _prepared["model"], batch(case, 2)[0], []
    tl.save(trained, out, into=original)
    for model, path in (
        (tl.load(original, backend=trained.backend.name), original),
        (trained, out),
    ):
        session = onnxruntime.InferenceSession(path)
        rows = [{name: array[at : at + 1] for name, array in inputs.items()} for at in (0, 1)]
        expected = np.concatenate([session.run(None, row)[0] for row in rows])
        gaps.append(float(np.abs(model.predict(inputs) - expected).max()))
    return gaps


def compare(case: Case, backends: list[str], rows: int, steps: int) -> bool:
    """Print a case's figures, and return whether its checks hold."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        weights, original = fetch(case, folder)
        for backend in backends:  # Compiling takes memory, but only once on a machine.
            with workers.new_process() as process:
                process.submit(prepare, backend, case, weights, original, rows).result()
                process.submit(timed_step).result()
        pool = {who: stack.enter_context(workers.new_process()) for who in ("pytorch", *backends)}
        for who, process in pool.items():
            process.submit(prepare, who, case, weights, original, rows).result()
        turns = [[p.submit(timed_step).result() for p in pool.values()] for _ in range(steps + 1)]
        losses, times, peaks = np.transpose(turns)
        seconds, peaks, passed = np.median(times[:, 1:], axis=1), peaks[:, -1], True
        print(f"{case.name}, batch {rows}, training {', '.join(case.modules)}")
        for at, who in enumerate(pool):
            line = (
                f"  {who:8} {1000 * seconds[at]:6.0f} ms ({seconds[at] / seconds[0]:.2f}×)"
                f" {peaks[at]:5.0f} MiB ({peaks[at] / peaks[0]:.2f}×)"
                f"  loss {losses[at, 0]:.5f} to {losses[at, -1]:.5f}"
            )
            if who in backends:
                gaps = pool[who].submit(differences, case, original, folder / "out.onnx").result()
                line += f"  off ONNX Runtime by {gaps[0]:.0e}, and {gaps[1]:.0e} after write-back"
                passed &= all(gap <= TOLERANCE for gap in gaps) and losses[at, -1] < losses[at, 0]
                passed &= np.allclose(losses[at], losses[0], rtol=1e-3)
            print(line, flush=True)
    return bool(passed)


def main() -> None:
    """Run the cases that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--backends", nargs="+", default=["numba", "numpy"])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after an untimed one")
    given = parser.parse_args()
    workers.confine(1)
    failed = [
        name
        for name in given.cases
        if not compare(CASES[name], given.backends, given.batch_size, given.steps)
    ]
    if failed:
        raise SystemExit(f"The checks failed for {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
