"""Set up .venv, then train, test or open the course. Needs only Python 3.11 or later.

python course.py train [-p NAME VALUE ...]   train lesson 02's GPT through papermill
python course.py test [NAME] [--slow]        run every check, or those of one family or lesson
python course.py lab                         open JupyterLab on the course map
python course.py refresh [NOTEBOOK ...]      run notebooks and store their outputs
python course.py site                        build the course as a website in _docs; needs Quarto
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
EXECUTED = Path("runs", "02_moe_gpt.ipynb")
COMMANDS = {
    "train": ["-m", "trainlib", "run", ROOT / "nbs" / "02_moe_gpt.ipynb", EXECUTED],
    "test": [ROOT / "scripts" / "check.py"],
    "lab": ["-m", "jupyterlab", f"--ServerApp.root_dir={ROOT}", ROOT / "nbs" / "index.ipynb"],
    "refresh": [ROOT / "scripts" / "refresh.py"],
    "site": [ROOT / "scripts" / "build_site.py"],
}


def set_up() -> None:
    """Make .venv and install into it, unless that was done for these very requirements."""
    inputs = b"".join((ROOT / name).read_bytes() for name in ("settings.ini", "constraints.txt"))
    wanted, stamp = hashlib.sha256(inputs).hexdigest(), VENV / "installed.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Installing into .venv. The first time, this takes a few minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt"]
    if subprocess.call([*install, "--editable", ".[lab,dev,tensorboard,wandb,comet]"], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above. Run this again to retry.")
    stamp.write_text(wanted)


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("The course needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(__doc__)
        return 0 if sys.argv[1:] in (["-h"], ["--help"]) else 2
    set_up()
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [PYTHON, *COMMANDS[sys.argv[1]], *sys.argv[2:]]
    child = subprocess.Popen(command, env=os.environ | {"PATH": path})
    # Ctrl+C reaches the child as well, and it needs time to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    if sys.argv[1] == "train" and status == 0:
        print(f"\nThe lesson, with its plots, is in {EXECUTED}.")
        print("Open it, or any other lesson, with: python course.py lab")
    return status


if __name__ == "__main__":
    sys.exit(main())
