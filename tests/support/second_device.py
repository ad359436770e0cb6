"""Run a command with a stand-in CUDA device, on a machine that has no GPU.

    python tests/support/second_device.py pytest tests/cuda/test_cuda.py -k resume
    python tests/support/second_device.py trainlib train gpt --preset smoke --save_dir runs/trial

Every Python process that the command starts gets the device, from start_up/stand_in_cuda.py.
STAND_IN_CARD=7.5 makes it a T4, and 9.0 an H100; the default is an A100.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

START_UP = Path(__file__).resolve().with_name("start_up")
BUILT = START_UP.parents[2] / "build" / "second_device"


class CannotBeBuilt(Exception):
    """This machine cannot have the stand-in, and the message says why."""


def built():
    """The compiled part, which is made once for each version of it and of torch."""
    torch = Path(find_spec("torch").origin).parent
    if sys.platform != "linux" or not shutil.which("g++"):
        raise CannotBeBuilt("the stand-in CUDA device needs Linux and g++")
    if any(torch.glob("lib/libtorch_cuda*")) or any(torch.glob("lib/libtorch_hip*")):
        raise CannotBeBuilt("the stand-in CUDA device needs a CPU-only build of torch")
    if not version("torch").startswith("2.13."):
        raise CannotBeBuilt("the stand-in CUDA device uses private calls of torch 2.13")
    source = START_UP / "stand_in_cuda.cpp"
    stamp = hashlib.sha256(source.read_bytes() + f"{torch} {version('torch')}".encode())
    library = BUILT / f"{stamp.hexdigest()[:16]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", partial]
        command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        done = subprocess.run([*command, "-ltorch_cpu", "-lc10"], capture_output=True, text=True)
        if done.returncode:
            raise CannotBeBuilt(f"g++ cannot build the stand-in CUDA device: {done.stderr[-500:]}")
        partial.replace(library)
    return library


def environment():
    """The variables under which a Python process has the device."""
    paths = filter(None, [str(START_UP), os.environ.get("PYTHONPATH")])
    return os.environ | {"STAND_IN_CUDA": str(built()), "PYTHONPATH": os.pathsep.join(paths)}


if __name__ == "__main__":
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], environment())
    except CannotBeBuilt as error:
        sys.exit(str(error))
