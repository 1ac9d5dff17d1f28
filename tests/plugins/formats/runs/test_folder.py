import json
import os
import threading

import pytest

import tapeloom as tl
from support.checkpoints import DATA, flip, small_fit, small_trainer, state
from tapeloom.extend import Strategy, read_snapshot
from tapeloom_plugins.formats.runs.versions import versions

WORSENING = DATA[0], -DATA[1]


def step_of(folder, version=None):
    return read_snapshot(folder, version=version)["trainer"]["progress"]["steps"]


def steps(folder):
    return [step_of(folder, version) for version in versions(folder)]


def keeping(folder, keep=None, **options):
    return {"callbacks": [tl.callbacks.Checkpoints(folder, keep=keep, **options)]}


@pytest.mark.parametrize(("every", "expected"), [(None, [3, 6, 7]), (2, [2, 4, 6, 7])])
def test_saves_come_at_intervals_and_at_the_end(tmp_path, every, expected):
    folder = tmp_path / "new" / "run"
    for _ in range(2):
        small_fit(small_trainer(), None, 7, **keeping(folder, every=every))
        assert steps(folder) == expected


def test_the_last_few_and_the_best_are_kept_across_resumes(tmp_path):
    for total in (9, 30):
        trainer = small_trainer(tl.optimizers.SGD(lr=0.1))
        small_fit(trainer, None, total, validation=WORSENING, **keeping(tmp_path, 2, every=10))
    best = min(trainer.progress.history, key=lambda record: record["validation_loss"])
    assert best["step"] < 20
    assert len(versions(tmp_path)) == 3
    assert (step_of(tmp_path, "best"), step_of(tmp_path, "latest")) == (best["step"], 30)
    model = tl.load(tmp_path, version="best", backend="numpy")
    assert tl.Trainer(model, "mse").evaluate(WORSENING)["loss"] == best["validation_loss"]


def test_the_best_follows_what_early_stopping_watches(tmp_path):
    watcher = tl.callbacks.EarlyStopping(None, monitor="loss", best="highest")
    trainer = small_fit(small_trainer(), tmp_path, 30, callbacks=[watcher])
    assert (
        step_of(tmp_path, "best") == max(trainer.progress.history, key=lambda r: r["loss"])["step"]
    )


def test_new_validation_data_starts_the_contest_afresh(tmp_path):
    small_fit(small_trainer(), tmp_path, 6, validation=DATA)
    small_fit(small_trainer(), tmp_path, 9, validation=(DATA[0], DATA[1] + 9), allow_changes=True)
    assert step_of(tmp_path, "best") == 9


def test_asking_for_what_is_not_there(tmp_path):
    with pytest.raises(tl.FileError, match="No such file"):
        tl.load(tmp_path / "absent")
    with pytest.raises(tl.FileError, match="holds no checkpoint"):
        tl.load(tmp_path)
    small_fit(small_trainer(), tmp_path, 0)
    with pytest.raises(tl.FileError, match=r"no version 7\. Its versions are: 1\."):
        tl.load(tmp_path, version=7)
    with pytest.raises(tl.FileError, match="validation score"):
        tl.load(tmp_path, version="best")
    with pytest.raises(tl.UsageError, match="'latest' or 'best'"):
        tl.load(tmp_path, version="newest")


def test_arguments_of_the_wrong_kind(tmp_path):
    trainer, path = small_trainer(), tmp_path / "a.tape"
    tl.save(trainer, path)
    for wrong in (None, "", "a\0.tape", b"a.tape"):
        with pytest.raises(tl.UsageError, match="Expected the path"):
            tl.load(wrong)
        with pytest.raises(tl.UsageError, match="Expected the path"):
            tl.save(trainer, wrong)
    with pytest.raises(tl.UsageError, match="The model to load weights into"):
        tl.load_weights(trainer, path)
    with pytest.raises(tl.FileError, match="is a file, but a run needs a folder"):
        small_fit(trainer, path, 3)


def test_strays_are_ignored_and_never_deleted(tmp_path):
    strays = ["notes.txt", "v1.tape", "v0000009.tape", "v000001.tape.bak", "vx.tape", ".mine.tmp"]
    for name in strays:
        (tmp_path / name).write_text("mine")
    (tmp_path / "v000002.tape").mkdir()
    (tmp_path / ".v000001.tape.0123456789ab.tmp").write_text("left by a killed writer")
    small_fit(small_trainer(), None, 9, **keeping(tmp_path, 1))
    ours = [".lock", "history.jsonl", "v000004.tape"]
    assert sorted(os.listdir(tmp_path)) == sorted([*strays, "v000002.tape", *ours])
    assert step_of(tmp_path) == 9


@pytest.mark.parametrize("harm", [lambda p: flip(p, 64), lambda p: p.write_bytes(b"")])
def test_a_damaged_newest_file_is_skipped_with_a_warning_and_kept(tmp_path, harm):
    small_fit(small_trainer(), tmp_path, 6)
    harm(tmp_path / "v000002.tape")
    with pytest.warns(tl.TapeloomWarning, match="v000002.tape is (damaged|empty)"):
        assert step_of(tmp_path) == 3
    with pytest.warns(tl.TapeloomWarning, match="Skipping"):
        resumed = small_fit(small_trainer(), None, 12, **keeping(tmp_path, 1))
    assert state(resumed) == state(small_fit(small_trainer(), None, 12))
    assert versions(tmp_path) == [2, 5]


def test_a_run_never_starts_afresh_over_unreadable_checkpoints(tmp_path):
    small_fit(small_trainer(), tmp_path, 3)
    (tmp_path / "v000002.tape").write_bytes(b"\x92\xa8tapeloom\x02 and a later layout")
    with pytest.raises(tl.FileError, match="newer than version 1"):
        small_fit(small_trainer(), tmp_path, 9)
    (tmp_path / "v000002.tape").unlink()
    flip(tmp_path / "v000001.tape", 64)
    with pytest.raises(tl.FileError, match=r"No checkpoint .* is sound"):
        small_fit(small_trainer(), tmp_path, 9)
    assert versions(tmp_path) == [1]


def test_a_trainer_that_is_level_or_ahead_is_not_rolled_back(tmp_path):
    results = []
    for folder in (tmp_path, None):
        trainer = small_fit(small_trainer(), folder, 4)
        trainer.groups["default"].lr = 0.2
        small_fit(trainer, folder, 5)
        trainer.step(*DATA)
        small_fit(trainer, None, 10)
        results.append(state(small_fit(trainer, folder, 12)))
    assert results[0] == results[1] == state(tl.load_trainer(tmp_path, backend="numpy"))


@pytest.mark.parametrize("allow_changes", [False, True])
def test_another_run_that_is_further_on_cannot_take_the_folder(tmp_path, allow_changes):
    small_fit(small_trainer(), tmp_path, 4)
    other = small_trainer()
    other.model.parameters["l0.bias"] = 1
    small_fit(other, None, 9)
    with pytest.raises(tl.UsageError, match="not the run that was saved"):
        small_fit(other, tmp_path, 12, allow_changes=allow_changes)
    with pytest.raises(tl.UsageError, match="not the run that was saved"):
        tl.save(other, tmp_path)
    assert steps(tmp_path) == [3, 4]


def test_save_adds_a_checkpoint_to_the_trainers_own_folder(tmp_path):
    trainer = small_fit(small_trainer(), tmp_path, 4)
    trainer.model.metadata["score"] = 0.5
    for _ in range(2):
        tl.save(trainer, tmp_path)
    assert steps(tmp_path) == [3, 4, 4]
    assert tl.load(tmp_path, backend="numpy").metadata == {"score": 0.5}
    trainer.model.metadata["score"] = 0.7
    small_fit(trainer, tmp_path, 4)
    assert tl.load(tmp_path, backend="numpy").metadata == {"score": 0.7}
    with pytest.raises(tl.UsageError, match="takes only a Trainer"):
        tl.save(trainer.model, tmp_path)
    with pytest.raises(tl.UsageError, match="reached step 4"):
        tl.save(small_fit(small_trainer(), None, 3), tmp_path)


def test_an_error_saves_nothing_and_the_history_follows_the_checkpoint(tmp_path):
    class Failing(tl.Callback):
        def on_step(self, trainer, loss):
            if trainer.progress.steps == 7:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small_fit(small_trainer(), tmp_path, 12, save_every=4, callbacks=[Failing()])
    assert steps(tmp_path) == [4]
    trainer = small_fit(small_trainer(), tmp_path, 12, save_every=4)
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == trainer.progress.history
    assert len(lines) == 4


def test_a_second_writer_is_refused(tmp_path):
    class Intruder(tl.Callback):
        def on_end(self, trainer):
            with pytest.raises(tl.FileError, match="another run is writing"):
                small_fit(small_trainer(), tmp_path, 9)

    small_fit(small_trainer(), tmp_path, 4, callbacks=[Intruder()])
    assert step_of(tmp_path) == 4


@pytest.mark.parametrize("version", ["latest", "best"])
def test_readers_work_while_a_writer_saves_and_prunes(tmp_path, version):
    def train(total):
        options = keeping(tmp_path, 1, every=1)
        small_fit(small_trainer(), None, total, validation=DATA, validate_every=1, **options)

    train(1)
    writer, seen = threading.Thread(target=train, args=(80,)), []
    writer.start()
    try:
        while writer.is_alive():
            seen.append(step_of(tmp_path, version))
    finally:
        writer.join()
    assert seen == sorted(seen)
    assert step_of(tmp_path) == 80


def test_only_the_leading_rank_touches_the_folder(tmp_path):
    class Follower(Strategy):
        def lead(self, action):
            return None

    small_fit(small_trainer(strategy=Follower()), tmp_path / "run", 7)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("keep", "left"), [(None, range(1, 10)), (5, range(5, 10))])
def test_a_resumed_run_keeps_as_many_as_it_did(tmp_path, keep, left):
    saving = tl.callbacks.Checkpoints(tmp_path, keep=keep)
    trainer = small_fit(small_trainer(), None, 18, callbacks=[saving])
    tl.save(small_fit(trainer, None, 21), tmp_path)
    small_fit(small_trainer(), tmp_path, 27)
    assert [int(path.stem[1:]) for path in sorted(tmp_path.glob("*.tape"))] == list(left)


def test_checkpoints_from_under_no_known_limit_go_only_when_one_is_given(tmp_path):
    trainer = small_trainer()
    for steps in range(3, 18, 3):
        tl.save(small_fit(trainer, None, steps), tmp_path)
    small_fit(small_trainer(), tmp_path, 30)
    assert [int(p.stem[1:]) for p in sorted(tmp_path.glob("*.tape"))] == [1, 2, 3, 4, 5, 8, 9, 10]
    small_fit(small_trainer(), None, 33, callbacks=[tl.callbacks.Checkpoints(tmp_path, keep=1)])
    assert len(list(tmp_path.glob("*.tape"))) == 1


def test_a_resumed_run_chooses_its_best_as_it_did(tmp_path):
    saving = tl.callbacks.Checkpoints(tmp_path, monitor="loss", best="highest")
    small_fit(small_trainer(), None, 6, callbacks=[saving], validation=DATA)
    small_fit(small_trainer(), tmp_path, 30, validation=DATA)
    assert tl.load_trainer(tmp_path, version="best", backend="numpy").progress.steps == 3
