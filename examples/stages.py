"""Running a study's stages: each once, after those that it needs, and by whichever copy of the script is free."""

import fcntl
import subprocess
import sys
import time


class Stages:
    """A subclass yields `stages()`: each with its name, the names of those that it needs, and its work."""

    def __init__(self, out, recipe):
        self.out, self.done, self._recipe = out, out / "done", repr(recipe)

    def run(self, only):
        self.done.mkdir(parents=True, exist_ok=True)
        record = self.done / "recipe"
        if record.exists() and record.read_text() not in ("", self._recipe):
            sys.exit(f"{self.out} holds a study with other settings: choose another --out")
        record.write_text(self._recipe)
        stages = [stage for stage in self.stages() if not only or stage[0] in only]
        while left := [stage for stage in stages if not self.is_done(stage[0])]:
            ready = [(name, work) for name, needs, work in left if all(map(self.is_done, needs.split()))]
            if not any(self.try_stage(name, work) for name, work in ready):
                time.sleep(2)

    def try_stage(self, name, work):
        with (self.done / f".{name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if not self.is_done(name):
                start = time.perf_counter()
                work()
                (self.done / name).write_text(f"{time.perf_counter() - start:.1f}")
        return True

    def is_done(self, stage):
        return (self.done / stage).exists()

    def minutes_of(self, stage):
        return float((self.done / stage).read_text()) / 60


def search_r1(*arguments):
    command = [sys.executable, "-m", "search_r1.cli", *map(str, arguments)]
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(status)


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
