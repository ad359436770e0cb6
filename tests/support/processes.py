"""`PYTHON`, a stand-in for `sys.executable` that has torch and transformers imported already.

    subprocess.run([PYTHON, "-m", "trainlib", "train", "gpt"], cwd=folder)

That takes a fraction of a second to start, where a new interpreter takes eight. The process is a
fork of start_up/fork_server.py, with the caller's arguments, folder, variables and streams. It gets
the caller's signals, imports trainlib afresh, and starts its own processes in the same way. Use
`sys.executable` for a test of what gets imported. Off Linux, the two are the same.
"""

import atexit
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

START_UP = Path(__file__).resolve().with_name("start_up")


def start_server():
    """Gives the program that asks it for a process. The server ends when this process does."""
    folder = TemporaryDirectory()
    address = f"{folder.name}/socket"
    program = Path(folder.name, "python")
    client = shlex.join([sys.executable, "-IS", str(START_UP / "fork_client.py"), address])
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, START_UP / "fork_server.py", str(listener.fileno()), program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # or `sys.stdout` of a fork would believe that it can seek
            pass_fds=[listener.fileno()],
            start_new_session=True,  # so that Ctrl+C reaches a process once, through its client
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    return str(program)


# Several processes run at once, and threads that compete for a core are slower than one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if "FORKED_PYTHON" not in os.environ:  # or else a process above this one has a server to share
    os.environ["NEW_PYTHON"] = sys.executable
    os.environ["FORKED_PYTHON"] = start_server() if sys.platform == "linux" else sys.executable
PYTHON = os.environ["FORKED_PYTHON"]
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
