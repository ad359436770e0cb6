import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_built_wheel_trains_on_the_sample_outside_the_checkout(tmp_path):
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "-t", site, wheel], check=True
    )
    code = (
        "from trainlib import api; from trainlib.data.reading import sample_path;"
        "api.train('gpt', 'smoke'); print(api.generate('runs/gpt-smoke'), sample_path('plays'))"
    )
    printed = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], cwd=site)
    assert str(site / "trainlib" / "data_samples" / "plays").encode() in printed
    assert (site / "trainlib" / "py.typed").exists()
