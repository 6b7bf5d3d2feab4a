import errno
import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from tests.runs.made_up import contents, weights
from tetherlm.errors import InputError, RunError
from tetherlm.report import write_report
from tetherlm.runs import strict_json
from tetherlm.runs.folder import RunFolder

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"


def opened(path, kind="grpo", *, overwrite=False, **options):
    return RunFolder(path, kind, overwrite=overwrite, **options)


def take_steps(folder, steps, save=()):
    for step in steps:
        folder.append("samples", [{"step": step, "completion": "x"}] * 2)
        folder.append("metrics", [{"step": step, "reward": step / 10}])
        folder.commit_step()
        if step in save:
            folder.save_checkpoint(step, {"seen": step}, weights(b"weights %d" % step))


def logged_steps(path, log="metrics"):
    return [json.loads(line)["step"] for line in (path / f"{log}.jsonl").read_text().splitlines()]


def checkpoint_names(path):
    return sorted(item.name for item in (path / "checkpoints").iterdir())


@pytest.fixture
def run(tmp_path):
    """Seven steps, with checkpoints at 4 and 6."""
    with opened(tmp_path / "run") as folder:
        folder.start(None, status="running", identity={"beta": 0.05, "reward_fingerprint": "a"})
        take_steps(folder, range(1, 8), save=(2, 4, 6))
        folder.save_model(weights())
    return tmp_path / "run"


@contextmanager
def files_limited_to(size):
    """The kernel then takes part of a write and refuses the rest, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_resuming_cuts_the_logs_back_to_the_checkpoint(run):
    assert checkpoint_names(run) == ["step-00000004", "step-00000006"]
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "rew')
    with opened(run) as folder:
        checkpoint = folder.latest_checkpoint()
        assert (checkpoint.step, checkpoint.state) == (6, {"seen": 6})
        assert (checkpoint.path / "model.safetensors").read_bytes() == b"weights 6"
        folder.start(checkpoint, device="cpu")
        take_steps(folder, [7, 8])
        assert folder.record["identity"]["beta"] == 0.05
    assert logged_steps(run) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert logged_steps(run, "samples") == sorted(logged_steps(run) * 2)


def test_a_checkpoint_holds_its_own_rows_but_not_an_unfinished_steps(tmp_path):
    with opened(tmp_path) as folder:
        folder.start(None)
        folder.append("metrics", [{"step": 1}])
        folder.append("samples", [{"step": 1}, {"step": 2}])
        folder.save_checkpoint(1, {}, weights())
    assert logged_steps(tmp_path) == logged_steps(tmp_path, "samples") == [1]


def test_edited_and_deleted_logs_are_cut_by_step(run, caplog):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[1:]))
    (run / "samples.jsonl").unlink()
    with opened(run) as folder:
        folder.start(folder.latest_checkpoint())
        take_steps(folder, [7])
    assert logged_steps(run) == [2, 3, 4, 5, 6, 7]
    assert logged_steps(run, "samples") == [7, 7]
    assert caplog.text.count("edited or deleted") == 2


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b" 6", b" 7", 1)),
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(run, caplog, name, damage):
    damage(run / "checkpoints" / "step-00000006" / name)
    with opened(run) as folder:
        checkpoint = folder.latest_checkpoint()
        assert checkpoint.step == 4
        assert f"step-00000006: {name}" in caplog.text
        folder.start(checkpoint)
        take_steps(folder, [5], save=[5])
    assert checkpoint_names(run) == ["step-00000004", "step-00000005"]
    assert logged_steps(run) == [1, 2, 3, 4, 5]


def test_no_changed_byte_of_the_manifest_is_believed(run):
    path = run / "checkpoints" / "step-00000006" / "checkpoint.json"
    whole = path.read_bytes()
    with opened(run) as folder:
        for index in range(len(whole)):
            path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
            assert folder.latest_checkpoint().step == 4


def test_losing_every_checkpoint_never_restarts_silently(run):
    for path in run.glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"?")
    with opened(run) as folder, pytest.raises(RunError, match=r"Every checkpoint.*--overwrite"):
        folder.latest_checkpoint()
    shutil.rmtree(run / "checkpoints")
    with opened(run) as folder, pytest.raises(RunError, match=r"step 6.*gone.*--overwrite"):
        folder.latest_checkpoint()
    assert logged_steps(run)[-1] == 7


def edit_record(run, **fields):
    """Sets these fields, and removes those given as `...`."""
    stored = json.loads((run / "run.json").read_text()) | fields
    (run / "run.json").write_text(
        json.dumps({name: value for name, value in stored.items() if value is not ...})
    )


RECORD_DAMAGE = {
    "cut": lambda run: (run / "run.json").write_bytes((run / "run.json").read_bytes()[:60]),
    "empty": lambda run: (run / "run.json").write_bytes(b""),
} | {
    f"{name} is {value}": partial(edit_record, **{name: value})
    for name in ("format", "format_version", "kind", "identity")
    for value in (..., None, [1])
}


@pytest.mark.parametrize("damage", RECORD_DAMAGE)
def test_a_damaged_record_is_restored_from_a_checkpoint(run, damage, caplog):
    before = json.loads((run / "run.json").read_text())
    RECORD_DAMAGE[damage](run)
    with pytest.raises(InputError, match="holds a grpo run"):
        opened(run, "pretrain", overwrite=True)
    with opened(run) as folder:
        with pytest.raises(InputError, match=r"beta was 0\.05"):
            folder.refuse_changes({"beta": 0.1})
        folder.refuse_changes({"beta": 0.05})
        folder.start(folder.latest_checkpoint(), status="running")
    assert json.loads((run / "run.json").read_text()) == before
    assert "run.json is damaged" in caplog.text


@pytest.mark.parametrize("damage", RECORD_DAMAGE)
def test_a_damaged_record_with_no_copy_gives_a_message_and_can_be_overwritten(tmp_path, damage):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    RECORD_DAMAGE[damage](run)
    with pytest.raises(InputError, match=r"run\.json is damaged.*--overwrite"), opened(run) as folder:
        folder.refuse_changes({"beta": 0.05})
    with opened(run, overwrite=True) as folder:
        folder.start(None)
    assert logged_steps(run) == [] and not (run / "checkpoints").exists()


@pytest.mark.parametrize("value", [..., None, 1.5])
@pytest.mark.parametrize(
    "name", ["id", "total_steps", "result", "warnings", "peak_memory", "checkpoint_step"]
)
def test_a_field_that_can_be_made_again_is_left_out_when_it_is_wrong(run, name, value):
    finished = {"status": "finished", "total_steps": 6, "result": {"metrics": {"step": 6}}}
    edit_record(run, **finished | {name: value})
    with opened(run) as folder:
        assert (name in folder.record) == (name == "id")
        assert (folder.record["status"] == "finished") == (name not in finished)
        assert folder.latest_checkpoint().step == 6


def test_a_failed_validation_leaves_no_trace(tmp_path, run):
    before = contents(run)
    for path in (tmp_path / "new" / "deeper", run):
        with pytest.raises(KeyError), opened(path, overwrite=True) as folder:
            assert folder.record is None and folder.latest_checkpoint() is None
            raise KeyError
    assert list(tmp_path.iterdir()) == [run]
    assert contents(run) == before


def test_overwrite_removes_only_the_runs_own_files(run, tmp_path):
    (run / "notes.txt").write_text("mine")
    shutil.copytree(run / "model", run / "best")
    (run / "model").rename(tmp_path / "kept")
    (run / "model").symlink_to(tmp_path / "kept")
    with opened(run, overwrite=True) as folder:
        folder.start(None, status="running")
        assert "identity" not in folder.record
    assert sorted(item.name for item in run.iterdir()) == [
        "metrics.jsonl",
        "notes.txt",
        "run.json",
        "samples.jsonl",
    ]
    assert logged_steps(run) == []
    assert (tmp_path / "kept" / "model.safetensors").exists()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("thesis.tex", "mine"),
        ("metrics.jsonl", "{}"),
        ("run.json", '{"kind": "grpo", "format_version": 1}'),
        ("run.json", "[]"),
        ("run.json", '{"format": "tetherlm-run", "for'),
    ],
)
def test_a_foreign_folder_is_refused_untouched(tmp_path, overwrite, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name):
        opened(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == {name: text.encode()}


def test_the_other_kind_of_run_and_a_file_are_refused(run):
    with pytest.raises(InputError, match="holds a grpo run"):
        opened(run, "pretrain", overwrite=True)
    for path in (run / "run.json", run / "run.json" / "below"):
        with pytest.raises(InputError, match="Not a directory"):
            opened(path)


def test_read_only_takes_no_lock_and_writes_nothing(run, tmp_path):
    with opened(run):
        before = contents(tmp_path)
        for path, overwrite, step in [(run, False, 6), (run, True, None), (tmp_path / "new", False, None)]:
            with opened(path, overwrite=overwrite, read_only=True) as folder:
                checkpoint = folder.latest_checkpoint()
                assert (checkpoint and checkpoint.step) == step
                folder.start(checkpoint, status="running")
                take_steps(folder, [7], save=[7])
                folder.update(status="finished")
                folder.save_model(weights(b"other"))
        assert contents(tmp_path) == before
        assert list(tmp_path.iterdir()) == [run]


def test_changes_are_refused_by_name(run):
    with opened(run) as folder:
        folder.update(
            identity={"beta": 0.05, "reward": ["a", "b"], "prompts_fingerprint": "1", "text": "x" * 500}
        )
        folder.refuse_changes({"beta": 0.05, "reward": ("a", "b"), "unset": None})
        with pytest.raises(InputError) as refusal:
            folder.refuse_changes({"beta": 0.1, "prompts_fingerprint": "2", "text": "x" * 499 + "\x1b"})
        with pytest.raises(InputError, match="--allow-changed-reward"):
            folder.refuse_changes({"reward_fingerprint": "b"})
    message = str(refusal.value)
    assert "beta was 0.05, and is now 0.1" in message and "the content of prompts changed" in message
    assert "--overwrite" in message and "reward" not in message
    assert "x\\x1b" in message and len(message) < 600


def test_a_full_disk_leaves_whole_steps_and_loses_no_row(run):
    with opened(run) as folder:
        folder.start(folder.latest_checkpoint())
        before = contents(run)
        folder.append("samples", [{"step": 7}])
        folder.append("metrics", [{"step": 7, "padding": "x" * 5000}])
        with pytest.raises(RunError, match=r"write the logs.*resume from step 6"), files_limited_to(4000):
            folder.commit_step()
        assert contents(run) == before
        folder.save_checkpoint(7, {}, weights())
    assert logged_steps(run)[-2:] == logged_steps(run, "samples")[-2:] == [6, 7]


def test_a_full_disk_spoils_no_checkpoint_model_or_record(run, caplog):
    def write(path):
        save_file({"w": np.zeros(5000)}, path / "model.safetensors")

    with opened(run) as folder:
        folder.start(folder.latest_checkpoint())
        before = contents(run)
        for attempt in (
            lambda: folder.save_checkpoint(7, {}, write),
            lambda: folder.save_model(write),
            lambda: folder.update(padding="x" * 5000),
        ):
            with pytest.raises(RunError, match=r"File too large.*same command"), files_limited_to(4000):
                attempt()
        assert contents(run) == before


def test_no_space_says_to_free_some_and_a_bug_is_not_disguised(run):
    with opened(run) as folder:
        with pytest.raises(RunError, match=r"No space left on device\. Free some space"):
            folder.save_model(lambda _: Path("/dev/full").write_bytes(b"x"))
        with pytest.raises(ZeroDivisionError):
            folder.save_model(lambda _: 1 / 0)


def saving(*names):
    def write(folder):
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("new")

    return write


@pytest.mark.parametrize("name", ["model", "best"])
def test_saving_again_keeps_the_users_files_and_no_stale_weights(run, name):
    shards = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    mine = ["README.md", "model.gguf", "model-q4.safetensors", "onnx/model.safetensors", "templates/mine"]
    with opened(run) as folder:
        folder.save_model(saving("README.md", "templates/ours", *shards), name)
        assert not (run / name / "model.safetensors").exists()
        (run / name / "onnx").mkdir()
        for path in mine:
            (run / name / path).write_text("mine")
        folder.save_model(saving("README.md", "templates/ours", "model.safetensors"), name)
    ours = {"templates/ours": b"new", "model.safetensors": b"new"}
    assert contents(run / name) == dict.fromkeys(mine, b"mine") | ours


def test_a_merged_model_beside_an_adapter_is_the_users(run):
    with opened(run) as folder:
        folder.save_model(saving("adapter_model.safetensors"))
    assert contents(run / "model") == {"adapter_model.safetensors": b"new", "model.safetensors": b"weights"}


@pytest.mark.parametrize("swapped", [False, True])
def test_the_users_files_outlive_a_kill_while_the_model_is_replaced(run, swapped):
    (run / "model" / "notes.txt").write_text("mine")
    (run / "model").rename(run / ".model.replaced")
    if swapped:
        (run / "model").mkdir()
        weights()(run / "model")
    with opened(run) as folder:
        folder.start(folder.latest_checkpoint())
    assert contents(run / "model") == {"model.safetensors": b"weights", "notes.txt": b"mine"}
    assert not (run / ".model.replaced").exists()


def test_a_saved_model_is_as_readable_as_any_other_file(run):
    with opened(run) as folder:
        folder.save_model(lambda path: save_file({"w": np.zeros(1)}, path / "model.safetensors"))
    assert (run / "model" / "model.safetensors").stat().st_mode == (run / "run.json").stat().st_mode


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL])
def test_a_disk_without_locks_or_syncing_warns_and_works(tmp_path, monkeypatch, caplog, code):
    def unsupported(*_):
        raise OSError(code, "Not here")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("os.fsync", unsupported)
    with opened(tmp_path / "run") as folder:
        folder.start(None)
        take_steps(folder, [1], save=[1])
    with opened(tmp_path / "run") as folder:
        assert folder.latest_checkpoint().step == 1
    assert "without locks" in caplog.text and not (tmp_path / "run" / ".lock").exists()


def test_non_finite_numbers_are_logged_as_null():
    row = {
        "a": float("nan"),
        "b": [float("-inf"), np.float32("inf"), np.int64(3)],
        "c": Path("x"),
        "d": "NaN",
    }
    assert strict_json.encode(row) == b'{"a": null, "b": [null, null, 3], "c": "x", "d": "NaN"}\n'


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\x1b\x85\x9b\u2028\udc80\\")))
def test_any_text_is_one_harmless_line_that_reads_back(text):
    line = strict_json.encode({"completion": text}).decode()
    assert len(line.splitlines()) == 1 and not set(line) & set("\x1b\x9b")
    assert json.loads(line) == {"completion": text}


def test_a_version_1_folder_resumes(tmp_path):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    with opened(run) as folder:
        folder.refuse_changes({"beta": 0.05})
        checkpoint = folder.latest_checkpoint()
        assert (checkpoint.step, checkpoint.state) == (2, {"beta": 0.05})
        assert load_file(checkpoint.path / "model.safetensors")["w"].tolist() == [1, 2]
        assert logged_steps(run) == [1, 2, 3]
        folder.start(checkpoint)
    write_report([run])
    assert logged_steps(run) == [1, 2]
    assert "from 0.25 to 0.5" in (run / "report.html").read_text()


def test_newer_formats_are_refused(run, monkeypatch):
    with opened(run) as folder:
        with monkeypatch.context() as newer:
            newer.setattr("tetherlm.runs.checkpoints.FORMAT_VERSION", 99)
            newer.setattr("tetherlm.runs.record.FORMAT_VERSION", 99)
            folder.save_checkpoint(7, {}, weights())
        with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
            folder.latest_checkpoint()
    with pytest.raises(InputError, match=r"run\.json has format version 99.*Upgrade"):
        opened(run, overwrite=True)


def test_nothing_here_imports_torch(run):
    script = (
        "import sys; from tetherlm import report; from tetherlm.runs import folder, trackers\n"
        "with folder.RunFolder(sys.argv[1], 'grpo', overwrite=False) as f:\n"
        "    trackers.Trackers(['tensorboard'], f, {}, 1).close(); report.write_report([f.path])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, run]).returncode == 0
