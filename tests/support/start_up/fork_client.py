"""Stands for a process of fork_server.py: it passes on signals, and ends as that process does.

fork_client.py SOCKET PYTHON'S ARGUMENTS
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

address, *words = sys.argv[1:]
inherits_files = len(os.listdir("/proc/self/fd")) > 4  # noqa: PTH208  (three streams, and the list)
request = {"words": words, "folder": os.getcwd(), "variables": dict(os.environ)}  # noqa: PTH109

connection = socket.socket(socket.AF_UNIX)
connection.connect(address)
socket.send_fds(connection, [b"\n"], [0, 1, 2])
connection.sendall(json.dumps(request | {"inherits_files": inherits_files}).encode() + b"\n")
answers = connection.makefile()
pid = int(answers.readline())
if not pid:  # a fork would not be like a new process
    os.execv(sys.executable, [sys.executable, *words])


def pass_on(number, frame):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, pass_on)
status = int(answers.readline())
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
