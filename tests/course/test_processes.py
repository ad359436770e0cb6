"""A process from `processes.PYTHON` behaves as a new interpreter does."""

import os
import signal
import subprocess
import sys

import pytest
from processes import PYTHON, TORCHRUN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is a new interpreter")
PROGRAM = """
import atexit, os, sys
sys.stdout.reconfigure(encoding="utf-8")
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["COLOUR"], input(), "trainlib" in sys.modules)
sys.exit("the message")
"""
RANK = """
import os, sys
os.write(1, f"{os.environ['RANK']}:{'torch' in sys.modules} ".encode())
"""
WAITING = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("words", [["-c", PROGRAM], ["-m", "program"], ["-u", "program.py"]])
def test_it_prints_and_ends_as_a_new_interpreter(tmp_path, words):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": os.environ | {"COLOUR": "red"}, "input": b"typed\n"}
    forked, new = (
        subprocess.run([python, *words, "a b"], capture_output=True, **options)
        for python in (PYTHON, sys.executable)
    )
    assert (forked.returncode, forked.stdout, forked.stderr) == (1, new.stdout, b"the message\n")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_ends_it(name):
    process = subprocess.Popen([PYTHON, "-c", WAITING], stdout=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(signal.Signals[name])
    process.communicate(timeout=60)  # the stream closes only when the fork has ended too
    assert process.returncode == -signal.Signals[name]


def test_each_draws_its_own_random_numbers():
    code = "import numpy, random, torch\n"
    code += "print(numpy.random.rand(), random.random(), torch.rand(()).item())"
    one, other = (subprocess.check_output([PYTHON, "-c", code]).split() for _ in range(2))
    assert not set(one) & set(other)


def test_a_setting_that_libraries_read_on_import_gets_a_new_interpreter():
    command = [PYTHON, "-c", "import sys; print('torch' in sys.modules)"]
    assert subprocess.check_output(command, env=os.environ | {"HF_HOME": "other"}) == b"False\n"


def test_torchrun_forks_its_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    printed = subprocess.check_output([*TORCHRUN, tmp_path / "rank.py"], text=True)
    assert sorted(printed.split()) == ["0:True", "1:True"]
