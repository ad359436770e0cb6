"""The scripts of docs/servers.md, run as they are written but for their size."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from places import ROOT
from processes import TORCHRUN

from trainlib.core.checkpoints import Checkpoints
from trainlib.core.reporting import read_log

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="runs bash")]


def snippet(language):
    page = (ROOT / "docs/servers.md").read_text("utf-8")
    return re.search(rf"```{language}\n(.*?)```", page, re.S)[1]


def test_the_slurm_job_saves_on_its_warning_queues_again_and_then_ends(tmp_path, play):
    script = snippet("bash").replace("--preset full", "--preset smoke --total_steps 300")
    script = re.sub(r"\S+torchrun --standalone --nproc-per-node 8", " ".join(TORCHRUN), script)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/play.txt").write_bytes(play.read_bytes())
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    run, command = tmp_path / "runs/big", ["bash", "-c", script]

    job = subprocess.Popen(command, cwd=tmp_path, env=env)
    while len(read_log(run / "train_log.csv").get("step", [])) < 5 and job.poll() is None:
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    job.wait(300)
    assert Checkpoints(run).last() == read_log(run / "train_log.csv")["step"][-1] < 300

    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert read_log(run / "train_log.csv")["step"] == list(range(1, 301))
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


def test_the_sweep_gives_a_table_and_a_plot(tmp_path):
    (tmp_path / "nbs").symlink_to(ROOT / "nbs")
    table = subprocess.check_output([sys.executable, "-c", snippet("python")], cwd=tmp_path)
    scores = re.findall(r"^\| [\d.]+ \| ([\d.]+) \|", table.decode(), re.M)
    assert len(set(scores)) == 3 and (tmp_path / "runs/sweep.png").stat().st_size
