import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")
@pytest.mark.parametrize("kills", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_again_and_again_equals_an_unbroken_one(tmp_path, play, kills):
    command = [
        sys.executable,
        Path(__file__).with_name("kill_worker.py"),
        tmp_path,
        play,
        str(kills),
    ]
    printed = subprocess.check_output(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=1800
    )
    killed = json.loads(printed.splitlines()[-1])
    assert len(killed) == kills and {"cache", "save", "update", "export"} <= set(killed)
    for name in ("train_log.csv", "eval_log.csv", "export/model.safetensors"):
        whole, broken = (tmp_path / run / "run" / name for run in ("whole", "killed"))
        assert broken.read_bytes() == whole.read_bytes()
