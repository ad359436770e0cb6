"""Runs the tests in test_cuda*.py where there is no GPU, on the stand-in of second_device.py."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import second_device
import torch

TESTS = Path(__file__).parent


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_cuda_tests_pass_on_the_stand_in(tmp_path, which):
    if torch.cuda.is_available():
        pytest.skip("the CUDA tests run on this machine's own GPU")
    try:
        environment = second_device.environment()
    except second_device.CannotBeBuilt as reason:
        pytest.skip(str(reason))
    environment.pop("PYTEST_XDIST_WORKER", None)
    if which == "not slow":
        environment["HF_HUB_OFFLINE"] = "1"
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", *sorted(TESTS.glob("test_cuda*.py"))]
    command += ["-m", f"{which} and not real_gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--basetemp={tmp_path / 'tests'}", f"--junitxml={report}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    reasons = {skip.get("message") for skip in ElementTree.parse(report).iter("skipped")}
    assert "needs CUDA" not in reasons, f"The stand-in did not start: {done.stderr}"
