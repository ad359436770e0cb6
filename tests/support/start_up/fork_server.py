"""Imports the large libraries once, and forks a process for each fork_client.py that connects.

fork_server.py LISTENING_FILE_NUMBER CLIENT_PROGRAM     until its standard input is closed
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

LIBRARIES = """
    torch._dynamo torch.distributed.fsdp torch.distributed.launcher accelerate datasets peft
    transformers.modeling_utils transformers.models.auto.modeling_auto
    transformers.models.auto.tokenization_auto transformers.models.qwen3_moe.modeling_qwen3_moe
    diffusers.models.unets.unet_2d_condition diffusers.pipelines.pipeline_utils
    transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama
    transformers.models.t5.modeling_t5 scipy.signal soundfile inflect sacrebleu
    matplotlib.figure matplotlib.backends.backend_agg ipykernel.kernelapp papermill
""".split()  # noqa: SIM905
READ_ON_IMPORT = ("HF_", "OMP_", "CUDA_", "STAND_IN_")


@cache
def import_libraries():
    from trainlib.core.hardware import import_bitsandbytes

    import_bitsandbytes()  # as trainlib does it, with no call to the Hub
    for name in LIBRARIES:
        import_module(name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "trainlib"]:
        del sys.modules[name]
    gc.freeze()


def settings_in(variables):
    return {name: value for name, value in variables.items() if name.startswith(READ_ON_IMPORT)}


SETTINGS = settings_in(os.environ)


def can_be_forked(request):
    """Whether a fork would do what a new interpreter does. A GPU's driver does not survive one."""
    first = request["words"][0]
    is_plain = first in ("-c", "-m") or not first.startswith("-")
    is_alike = settings_in(request["variables"]) == SETTINGS and not request["inherits_files"]
    return is_plain and is_alike and not sys.modules["torch"].cuda.is_available()


def watch(pid, connection):
    """Tell the client how the process ends, and kill the process if the client is killed."""
    connection.sendall(b"%d\n" % pid)
    if connection in select.select([connection, os.pidfd_open(pid)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    connection.sendall(b"%d\n" % status)


def answer(connection):
    """Returns only in the process that the client asked for, with its request."""
    with connection, suppress(ConnectionError):
        streams = socket.recv_fds(connection, 1, 3)[1]
        request = json.loads(connection.makefile().readline())
        if request["words"][:1] == ["-u"]:  # as torchrun starts its ranks
            del request["words"][0]
            sys.stdout.reconfigure(line_buffering=True)
        if not can_be_forked(request):
            connection.sendall(b"0\n")
        elif pid := os.fork():
            watch(pid, connection)
        else:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return request
    os._exit(0)


def reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(listener):
    """Returns only in a new process, with the request for it."""
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            import_libraries()
            connection = listener.accept()[0]
            if not os.fork():
                return answer(connection)
            connection.close()
            reap()
    reap()
    os._exit(0)


def become(words, folder, variables, **_):
    """Do what `python WORDS` would."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.path[:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    main = sys.modules["__main__"] = ModuleType("__main__")
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, folder)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")


def status_of(request):
    try:
        become(**request)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def leave():
    """End before Python takes every imported module apart, which costs a fork a second."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    status = 1
    atexit.register(leave)  # the first to be registered is the last to run
    request = serve(socket.socket(fileno=int(sys.argv[1])))
    sys.executable = sys.argv[2]
    status = status_of(request)
