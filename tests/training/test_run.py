import errno
import json
import logging
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load, load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from egoground.cli import main
from egoground.errors import InputError
from egoground.networks.checkpoints import load_network, save_network
from egoground.networks.network import new_network
from egoground.training.dataset import TrainingDataset
from egoground.training.initialization import load_compatible_modules
from egoground.training.recipe import RuntimeConfig
from egoground.training.run import train
from egoground.training.run_directory import TrainingProgress, read_recipe
from egoground.training.sampler import BatchSampler
from egoground.utils.locks import lock_output
from support.tiny_networks import make_tiny_config, make_tiny_network, perturb_weights
from support.tiny_training import have_equal_tensors, make_tiny_recipe, write_preset

CPU_RUNTIME = RuntimeConfig(device="cpu")


class FinishedRun(NamedTuple):
    directory: Path
    progress: TrainingProgress


def read_scalar_events(run_directory, tag):
    return EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars(tag)


def has_optimizer_state(state_path):
    return state_path.exists() and any(
        name.startswith("optimiser") for name in load(state_path.read_bytes())
    )


def inject_nan_features(monkeypatch, is_selected):
    """Set NaN feature maps where `is_selected(sample_index)`. Return the list of sample names."""
    load_sample, sample_names, sample_indices = TrainingDataset.load_sample, [], count()

    def load_sample_with_nan(self, spec):
        sample = load_sample(self, spec)
        if not is_selected(next(sample_indices)):
            return sample
        sample_names.append(sample.name)
        feature_maps = [torch.full((len(sample.scene.images), 4, 4, 16), torch.nan)] * 4
        return replace(sample, scene=replace(sample.scene, feature_maps=feature_maps))

    monkeypatch.setattr(TrainingDataset, "load_sample", load_sample_with_nan)
    return sample_names


@pytest.fixture(scope="module")
def finished_run(data_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    progress = train(data_root, directory, make_tiny_recipe(), machine=CPU_RUNTIME)
    return FinishedRun(directory, progress)


def test_train_writes_config_logs_and_checkpoints(finished_run):
    directory, progress = finished_run
    assert read_recipe(directory) == make_tiny_recipe()
    assert [event.step for event in read_scalar_events(directory, "loss/total")] == [1, 2, 3, 4]
    assert [event.step for event in read_scalar_events(directory, "val/Overall@0.25")] == [2, 4]
    assert (progress.step, progress.skipped) == (4, 0)
    assert load_network(directory / "best.safetensors").config == make_tiny_recipe().network


def test_train_accepts_string_paths(data_root, finished_run):
    root, directory = str(data_root), str(finished_run.directory)
    progress = train(root, directory, make_tiny_recipe(), annotations=root, machine=CPU_RUNTIME)
    assert progress == finished_run.progress


def test_train_updates_exactly_the_trainable_parameters(finished_run):
    initial_params = dict(make_tiny_network("baseline").named_parameters())
    final_weights = load_file(finished_run.directory / "last.safetensors")
    for name, param in initial_params.items():
        assert torch.equal(param, final_weights[name]) != param.requires_grad, name
    state = load_file(finished_run.directory / "state.safetensors")
    moment_count = sum(state[name].numel() for name in state if name.endswith("/exp_avg"))
    trainable_count = sum(param.numel() for param in initial_params.values() if param.requires_grad)
    assert moment_count == trainable_count


def test_best_checkpoint_has_the_highest_validation_score(data_root, tmp_path, monkeypatch):
    scores = iter([0.2, 0.5, 0.3])

    def validate_network(network, *_):
        score = next(scores)
        save_network(network, tmp_path / str(score))
        return {"Overall@0.25": score}

    monkeypatch.setattr("egoground.training.run.validate_network", validate_network)
    recipe = make_tiny_recipe(epochs=3, epoch_steps=1)
    train(data_root, tmp_path / "run", recipe, machine=CPU_RUNTIME)
    assert have_equal_tensors(tmp_path / "run/best.safetensors", tmp_path / "0.5")
    assert have_equal_tensors(tmp_path / "run/last.safetensors", tmp_path / "0.3")


def test_killed_run_resumes_to_bit_identical_weights(data_root, tmp_path):
    config = make_tiny_config("combined")
    config = replace(config, proxy=replace(config.proxy, dropout=0.2, drop="random"))
    recipe = make_tiny_recipe(
        "combined", network=config, batch=3, epoch_steps=3, category_ratio=0.3
    )
    command = ["train", str(data_root), "--preset", write_preset(tmp_path / "tiny.json", recipe)]
    command += ["--device", "cpu", "--save-minutes", "0", "--out"]
    killed_run, reference_run = tmp_path / "killed", tmp_path / "reference"
    with subprocess.Popen([sys.executable, "-m", "egoground", *command, killed_run]) as process:
        while process.poll() is None and not has_optimizer_state(killed_run / "state.safetensors"):
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    (killed_run / f".{'0' * 32}.safetensors").write_bytes(b"partial write")

    reference_status = main([*command, str(reference_run)])
    assert reference_status == 0
    assert not have_equal_tensors(
        killed_run / "last.safetensors", reference_run / "last.safetensors"
    )
    resume_status = main([*command, str(killed_run)])
    assert resume_status == 0
    for filename in ("last.safetensors", "best.safetensors", "state.safetensors"):
        assert have_equal_tensors(killed_run / filename, reference_run / filename)
    resumed_losses, reference_losses = (
        [(event.step, event.value) for event in read_scalar_events(directory, "loss/total")]
        for directory in (killed_run, reference_run)
    )
    assert resumed_losses == reference_losses
    assert not list(killed_run.glob(".*.safetensors"))


def test_run_resumes_after_a_full_disk(data_root, finished_run, tmp_path, monkeypatch, capsys):
    command = ["train", str(data_root), "--device", "cpu", "--out", str(tmp_path / "run")]
    command += ["--preset", write_preset(tmp_path / "tiny.json", make_tiny_recipe())]
    write_record, record_indices = RecordWriter.write, count()

    def write_until_full(writer, content):
        if next(record_indices) >= 8:  # in the second epoch
            raise OSError(errno.ENOSPC, "No space left on device")
        write_record(writer, content)

    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write", write_until_full)
        exit_statuses = [main(command)]
    exit_statuses.append(main(command))
    assert exit_statuses == [2, 0]
    stderr = capsys.readouterr().err
    assert "Free disk space" in stderr and "Resuming after step 2" in stderr
    assert have_equal_tensors(
        tmp_path / "run/last.safetensors", finished_run.directory / "last.safetensors"
    )
    assert [event.step for event in read_scalar_events(tmp_path / "run", "loss/total")] == [
        1,
        2,
        3,
        4,
    ]


def test_prefetched_samples_do_not_depend_on_worker_count(dataset):
    batch = next(BatchSampler(dataset, make_tiny_recipe()).iterate_batches())
    train_dataset = TrainingDataset(dataset, make_tiny_recipe())
    expected_samples, samples = (
        list(train_dataset.prefetch_samples(batch, worker_count)) for worker_count in (0, 2)
    )
    for sample, expected in zip(samples, expected_samples, strict=True):
        assert sample.sentences == expected.sentences
        assert torch.equal(sample.scene.points_room, expected.scene.points_room)
        assert torch.equal(sample.scene.images, expected.scene.images)


def test_train_never_overwrites_another_run(data_root, finished_run, tmp_path, monkeypatch):
    directory = shutil.copytree(finished_run.directory, tmp_path / "run")
    recipe, state_path = make_tiny_recipe(), directory / "state.safetensors"
    original_files = {path: path.read_bytes() for path in directory.glob("*.*")}
    with pytest.raises(InputError, match=r"recipe\.seed was 0 and is now 1"):
        train(data_root, directory, replace(recipe, seed=1), machine=CPU_RUNTIME)
    with pytest.raises(InputError, match=r"inputs\.start was None"):
        train(data_root, directory, recipe, directory / "last.safetensors", machine=CPU_RUNTIME)
    with pytest.raises(InputError, match=r"other files and no run\.json"):
        train(data_root, tmp_path, recipe, machine=CPU_RUNTIME)
    monkeypatch.setattr("egoground.utils.locks.LOCK_TIMEOUT_S", 0)
    with (
        lock_output(directory / ".lock", directory),
        pytest.raises(InputError, match="Another process"),
    ):
        train(data_root, directory, recipe, machine=CPU_RUNTIME)
    progress = train(data_root, directory, recipe, machine=CPU_RUNTIME)
    assert progress == finished_run.progress
    assert original_files == {path: path.read_bytes() for path in original_files}
    state_path.write_bytes(original_files[state_path][:-100])
    with pytest.raises(InputError, match="Cannot resume"):
        train(data_root, directory, recipe, machine=CPU_RUNTIME)
    state_path.unlink()
    with pytest.raises(InputError, match="contains checkpoints"):
        train(data_root, directory, recipe, machine=CPU_RUNTIME)


@pytest.mark.parametrize("preset", ["baseline", "combined", "detector"])
def test_non_finite_step_is_skipped_and_logged(preset, data_root, tmp_path, monkeypatch, caplog):
    nan_sample_names = inject_nan_features(monkeypatch, lambda sample_index: sample_index == 0)
    recipe = make_tiny_recipe(preset, epochs=1)
    with caplog.at_level(logging.WARNING, "egoground"):
        progress = train(data_root, tmp_path, recipe, machine=CPU_RUNTIME)
    assert (progress.step, progress.skipped) == (2, 1)
    [warning] = [message for message in caplog.messages if message.startswith("Skipped step 1")]
    assert warning.endswith(f"for {nan_sample_names[0]}")
    state = load_file(tmp_path / "state.safetensors")
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_consecutive_non_finite_steps_stop_the_run(data_root, tmp_path, monkeypatch):
    inject_nan_features(monkeypatch, lambda _: True)
    monkeypatch.setattr("egoground.training.run.MAX_CONSECUTIVE_SKIPS", 3)
    with pytest.raises(InputError, match=r"3 consecutive steps .* rendered/room"):
        train(data_root, tmp_path, make_tiny_recipe(epoch_steps=9, batch=2), machine=CPU_RUNTIME)


def test_bf16_loss_approximates_float32_loss(data_root, finished_run, tmp_path, request):
    AcceleratorState._reset_state(True)  # Accelerate allows only one precision per process
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    recipe = make_tiny_recipe(precision="bf16", epochs=1, epoch_steps=1)
    train(data_root, tmp_path, recipe, machine=CPU_RUNTIME)
    bf16_loss = read_scalar_events(tmp_path, "loss/total")[0].value
    float32_loss = read_scalar_events(finished_run.directory, "loss/total")[0].value
    assert bf16_loss != float32_loss
    assert bf16_loss == pytest.approx(float32_loss, rel=0.1)


def test_load_compatible_modules_loads_only_matching_shapes(tmp_path):
    detector = perturb_weights(make_tiny_network("detector", width=16))
    save_network(detector, path := tmp_path / "detector.safetensors")
    backbones = ["trunk.image_encoder", "trunk.point_encoder"]
    modules = load_compatible_modules(make_tiny_network("proxy"), path, load_detector_neck=False)
    assert modules == backbones
    grounding_network = make_tiny_network("baseline")
    modules = load_compatible_modules(grounding_network, path)
    assert modules == [*backbones, "trunk.neck.merges"]
    expected_state = detector.trunk.point_encoder.state_dict()
    torch.testing.assert_close(grounding_network.trunk.point_encoder.state_dict(), expected_state)

    save_network(grounding_network, path)
    assert "decoder" in load_compatible_modules(make_tiny_network("spatio-aware"), path)
    assert "text_projection" not in load_compatible_modules(make_tiny_network("proxy"), path)
    config, other_widths = make_tiny_config("baseline"), (16, 16, 16, 32)
    config = replace(config, image=replace(config.image, widths=other_widths))
    assert "trunk.image_encoder" not in load_compatible_modules(new_network(config), path)
    config = replace(config, sparse=replace(config.sparse, widths=other_widths))
    with pytest.raises(InputError, match="No backbone"):
        load_compatible_modules(new_network(config), path)


def test_flags_override_preset_and_checkpoint_config(data_root, finished_run, tmp_path, capsys):
    checkpoint = str(finished_run.directory / "best.safetensors")
    flags = "--preset spatio-aware --same-network --epochs 1 --epoch-steps 1 --batch 2 --views 2 "
    flags += "--validation.every 0 --network.decoder.queries 9 --network.loss.selection False"
    exit_status = main(
        ["train", str(data_root), "--out", str(tmp_path), "--start", checkpoint, *flags.split()]
    )
    assert exit_status == 0
    assert capsys.readouterr().out == f"{tmp_path / 'last.safetensors'}\n"
    recipe = json.loads((tmp_path / "run.json").read_text())["recipe"]
    assert (recipe["optimiser"]["schedule"], recipe["epochs"]) == ("cosine", 1)
    assert (recipe["network"]["width"], recipe["network"]["decoder"]["queries"]) == (32, 9)
    assert recipe["network"]["loss"]["selection"] is False


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--preset huge", "neither a preset nor a file"),
        ("--start none.safetensors", "no checkpoint"),
        ("--same-network", "--start"),
        ("--sentences complex", "has no embodiedscan_train_vg_all.json"),
        ("--batch 0", "batch"),
        ("--precision fp16 --device cpu", "requires a GPU"),
    ],
)
def test_invalid_flags_are_rejected_before_output_is_created(
    flags, expected_message, data_root, tmp_path, capsys
):
    exit_status = main(["train", str(data_root), "--out", str(tmp_path / "run"), *flags.split()])
    assert exit_status == 2
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_corrupt_frame_error_has_no_worker_traceback(data_root, tmp_path):
    corrupt_root = shutil.copytree(data_root, tmp_path / "data")
    for path in corrupt_root.glob("rendered/room[012]/*.png"):
        path.write_bytes(path.read_bytes()[:60])
    runtime_config = replace(CPU_RUNTIME, workers=1)
    with pytest.raises(InputError, match=r"^rendered/room\d: Frame 0000\d\.jpg"):
        train(corrupt_root, tmp_path / "run", make_tiny_recipe(), machine=runtime_config)
