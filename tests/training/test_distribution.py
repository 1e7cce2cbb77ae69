import json
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest
from support import slow
from training.launch import as_json, python_process, read_until, saved_model, train, weights_in

from kqat.core import compat
from kqat.training.record import read_record

RECIPE = ("--recipe", "resnet50-parallel", "--dataset", "sample", "--image-size", 28)
SHORT = ("--eval-examples", 64, "--formats", "pb")


def test_two_devices_train_as_one_does(tmp_path):
    runs = {}
    for module, bn in zip(compat.KERASES, (("--sync-bn",), ("--freeze-bn", 0)), strict=True):
        model = saved_model(module, tmp_path / f"{module.__name__}.keras", channels=3)
        runs[tmp_path / module.__name__] = (*RECIPE, *SHORT, "--model", model, "--steps", 2, *bn)
    mirrored = ("--distribute", "mirrored", "--devices", 2)
    commands = [("train", "--out", out / "two", *flags, *mirrored) for out, flags in runs.items()]
    words = json.dumps([list(map(str, command)) for command in commands])
    with python_process(Path(__file__).with_name("on_two_devices.py"), words) as process:
        printed, err = process.communicate()
        assert process.returncode == 0, err
    for facts in json.loads(printed.splitlines()[-1]):
        assert (facts["logged"], facts["apart"]) == (["accuracy", "loss"], [])
        assert facts["moved"] >= 7  # the first bias, which BN cancels, may stay
    for out, flags in runs.items():
        train(out / "one", *flags, "--no-evaluate")
        one, two = (weights_in(out / name / "model.keras") for name in ("one", "two"))
        # Only the order of float sums differs.
        np.testing.assert_allclose(two, one, rtol=1e-5, atol=1e-6)


@contextmanager
def two_workers(folder, *flags, second_also=()):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                python_process(
                    *("-m", "kqat", "train", "--distribute", "multi-worker", *flags),
                    *("--out", folder / f"worker{n}", *second_also * n),
                    TF_CONFIG=json.dumps(
                        {"cluster": cluster, "task": {"type": "worker", "index": n}}
                    ),
                    no_proxy="127.0.0.1",
                )
            )
            for n in range(2)
        ]


@slow
def test_two_workers_resume_after_one_is_killed(tmp_path):
    model = saved_model(keras, tmp_path / "start.keras", channels=3)
    flags = (*RECIPE, *SHORT, "--model", model, "--epochs", 100, "--checkpoint-every", 4 / 1500)
    with two_workers(tmp_path, *flags) as (chief, other):
        read_until(chief, "step 5/")
        other.kill()
        _, err = chief.communicate()
    assert (
        err == "kqat: error: Another worker has stopped. Start all workers again, with --resume.\n"
    )

    out = tmp_path / "worker0"
    done = int(max(out.glob("checkpoints/qat-*")).stem[4:])
    assert done >= 4
    with two_workers(tmp_path, *flags, "--resume", "--max-steps", done + 3) as workers:
        assert [(worker.communicate()[1], worker.returncode) for worker in workers] == [("", 0)] * 2
    assert not (tmp_path / "worker1").exists()
    results = read_record(out / "run.json").results
    assert results["training"]["qat"]["first_step"] == done + 1
    of_chief, of_other = results["training"]["qat"]["weights_by_worker"]
    assert of_chief == of_other
    scores = as_json("evaluate", max(out.glob("checkpoints/qat-*")))
    assert scores["top1"] == pytest.approx(results["accuracy"]["qat"]["top1"], abs=0)


@slow
def test_workers_with_other_flags_do_not_train(tmp_path):
    with two_workers(tmp_path, second_also=("--seed", 3, "--resume")) as workers:
        errors = [worker.communicate()[1] for worker in workers]
    assert all("The workers differ in --seed." in error for error in errors)
    assert not list(tmp_path.iterdir())
