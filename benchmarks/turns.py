"""Contenders start, prepare and compile side by side, and then take the device in turns."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

WAITING = "waiting for a turn"

# trainlib gives itself this setting of glibc on a CPU, so every contender gets it.
ALLOCATOR = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(1 << 30))


def wait_for_turn() -> None:
    """In a contender: give the device up, until it is this one's turn again."""
    print(f"\n{WAITING}", flush=True)
    if not sys.stdin.readline():
        sys.exit("The benchmark has ended.")


@dataclass(frozen=True)
class Entry:
    case: str
    name: str
    gigabytes: float  # a guess at what it needs of a GPU


def waves(entries: Sequence[Entry], gigabytes: float | None) -> list[list[Entry]]:
    """Groups that fit on a GPU of this size together. On a CPU, each case is a group."""
    found: list[list[Entry]] = []
    for entry in entries:
        for wave in found:
            total = sum(one.gigabytes for one in (*wave, entry))
            if total <= 0.9 * gigabytes if gigabytes else wave[0].case == entry.case:
                wave.append(entry)
                break
        else:
            found.append([entry])
    return found


class Contender:
    """One process of a wave."""

    def __init__(
        self, entry: Entry, folder: Path, flags: Sequence[str], threads: int | None
    ) -> None:
        self.entry, self.folder, self.notices = entry, folder, []
        self.log = folder.with_suffix(".log")
        folder.parent.mkdir(parents=True, exist_ok=True)
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            entry.case,
            *flags,
            "--one",
            entry.name,
            str(folder),
        ]
        shared = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)} if threads else {}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | ALLOCATOR | shared,
            )

    def waits(self) -> bool:
        """Returns when it has given the device up; False if it has ended."""
        assert self.process.stdout
        for line in self.process.stdout:
            if line.strip() == WAITING:
                return True
            self.notices += [line.strip()] * ("note:" in line)
        self.process.wait()
        return False

    def take_turn(self) -> bool:
        time.sleep(0.25)  # the last one's threads spin for a moment
        print(file=self.process.stdin, flush=True)
        return self.waits()


def run_wave(contenders: Sequence[Contender]) -> Iterator[Contender]:
    """Gives each contender as it ends. Nothing is timed until all have warmed up."""
    try:
        waiting = [one for one in contenders if one.waits()]
        yield from (one for one in contenders if one not in waiting)
        for case in dict.fromkeys(one.entry.case for one in contenders):
            rivals = [one for one in waiting if one.entry.case == case]
            while rivals:
                if (one := rivals.pop(0)).take_turn():
                    rivals.append(one)
                else:
                    yield one
    finally:
        for one in contenders:
            one.process.kill()
