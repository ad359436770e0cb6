"""Set up .venv, then train, test or open the course. Needs only Python 3.11 or later.

python course.py train [-p NAME VALUE ...]   train lesson 02's GPT, without its teaching cells
python course.py test [NAME] [--slow]        run every check, or those of one family or lesson
python course.py lab                         open JupyterLab on the course map
python course.py refresh [NOTEBOOK ...]      run notebooks and store their outputs
python course.py site                        build the course as a website in _docs; needs Quarto
"""

import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
SITE = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
EXECUTED = Path("runs", "02_moe_gpt.ipynb")
LESSON = ROOT / "nbs" / "02_moe_gpt.ipynb"
TRACKERS = ["tensorboard", "wandb", "comet"]
COMMANDS = {
    "train": ["-m", "trainlib", "run", LESSON, EXECUTED, "-p", "teach", "False"],
    "test": [ROOT / "scripts" / "check.py"],
    "lab": [
        *("-m", "jupyterlab", ROOT / "nbs" / "index.ipynb", f"--ServerApp.root_dir={ROOT}"),
        f"--LabApp.app_settings_dir={ROOT / 'scripts' / 'lab'}",  # opens the manual rendered
    ],
    "refresh": [ROOT / "scripts" / "refresh.py"],
    "site": [ROOT / "scripts" / "build_site.py"],
}


def extras_for(command: str, arguments: list[str]) -> list[str]:
    """What a command needs beyond the library."""
    if command == "train":
        return [name for name in TRACKERS if name in " ".join(arguments)]
    return ["lab", *TRACKERS] if command == "lab" else ["lab", "dev", *TRACKERS]


def stage(log: str) -> str:
    """What pip is doing, given what it has printed. It says nothing while it unpacks."""
    if found := re.search(r"(?m)^Installing collected packages: (.*)", log):
        names = [re.sub(r"[-.]", "_", name.lower()) for name in found[1].split(", ")]
        present = {path.name.split("-")[0].lower() for path in VENV.glob(f"{SITE}/*.dist-info")}
        waiting = [name for name in names if name not in present] or ["the last files"]
        return f"unpacking {waiting[0]}, {len(names) - len(waiting) + 1} of {len(names)}"
    fetched = re.findall(r"(?m)^Collecting ([\w.-]+)", log)
    return f"fetching {fetched[-1]}, package {len(fetched)}" if fetched else "starting pip"


def install(extras: list[str]) -> None:
    """Run pip, with one line of progress in place of its thousand."""
    target = f".[{','.join(extras)}]" if extras else "."
    command = [PYTHON, "-u", "-m", "pip", "install", "-c", "constraints.txt", "--editable", target]
    log = VENV / "pip.log"
    is_live = sys.stdout.isatty()
    began = time.monotonic()
    with log.open("wb") as file:
        pip = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
    while pip.poll() is None:
        line = f"{time.monotonic() - began:4.0f} s  {stage(log.read_text(errors='replace'))}"
        print(f"\r{line:70}" if is_live else line, end="" if is_live else "\n", flush=True)
        with suppress(subprocess.TimeoutExpired):
            pip.wait(1 if is_live else 10)
    if pip.returncode:
        print("", *log.read_text(errors="replace").splitlines()[-20:], sep="\n")
        sys.exit(f"The installation failed. {log} has all that pip said. Run this again to retry.")
    print("\n" * is_live + f"Installed in {time.monotonic() - began:.0f} s.", flush=True)


def set_up(extras: list[str]) -> None:
    """Make .venv and install into it, unless that was done for these very requirements."""
    inputs = b"".join((ROOT / name).read_bytes() for name in ("settings.ini", "constraints.txt"))
    version = hashlib.sha256(inputs).hexdigest()
    stamp = VENV / "installed.txt"
    done = stamp.read_text().split() if stamp.exists() else []
    if {version, *extras} <= set(done):
        return
    print("Installing into .venv. The first time, this takes a few minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    extras = sorted({*extras, *done[1:]})
    install(extras)
    stamp.write_text(" ".join([version, *extras]))


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("The course needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(__doc__)
        return 0 if sys.argv[1:] in (["-h"], ["--help"]) else 2
    set_up(extras_for(sys.argv[1], sys.argv[2:]))
    if sys.argv[1] == "train":
        print("Starting lesson 02, which trains a small GPT. Ctrl+C saves and stops.", flush=True)
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [PYTHON, *COMMANDS[sys.argv[1]], *sys.argv[2:]]
    child = subprocess.Popen(command, env=os.environ | {"PATH": path})
    # Ctrl+C reaches the child as well, and it needs time to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    if sys.argv[1] == "train" and status == 0:
        print(f"\nThis run of the lesson, with its plots, is in {EXECUTED}.")
        print("To learn how it works, open the course with: python course.py lab")
    return status


if __name__ == "__main__":
    sys.exit(main())
