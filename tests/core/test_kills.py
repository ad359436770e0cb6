import json
import os
import subprocess
import sys

import pytest
from places import SUPPORT
from processes import PYTHON

from trainlib.core.checkpoints import Checkpoints
from trainlib.recipes.catalog import recipe_names

EVERY_RECIPE = [pytest.param(name, 20, marks=pytest.mark.slow) for name in recipe_names()]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")
@pytest.mark.parametrize(("recipe", "kills"), [("gpt", 5), *EVERY_RECIPE])
def test_a_run_killed_again_and_again_equals_an_unbroken_one(tmp_path, play, recipe, kills):
    worker = SUPPORT / "kill_worker.py"
    printed = subprocess.check_output(
        [PYTHON, worker, tmp_path, recipe, play, str(kills)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=1800,
    )
    killed = json.loads(printed.splitlines()[-1])
    whole, broken = (tmp_path / run / "run" for run in ("whole", "killed"))
    assert len(killed) == kills and {"assets", "save", "update", "export"} <= set(killed)
    assert ("cache" in killed) == (tmp_path / "whole/cache").exists()
    last = Checkpoints(whole).path(Checkpoints(whole).last())
    files = [*whole.glob("*.csv"), *whole.glob("export/**/*.safetensors")]
    for file in [*files, *last.glob("*.safetensors")]:
        assert (broken / file.relative_to(whole)).read_bytes() == file.read_bytes(), file.name
