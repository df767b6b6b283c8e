"""Where a step's metrics go."""

import math
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from verl.utils.console import say
from verl.utils.run_folder import RunFolder


class Tracker:
    def __init__(self, folder: RunFolder, loggers: Sequence[str]) -> None:
        self._folder = folder
        self._to_console = "console" in loggers
        if others := [name for name in loggers if name != "console"]:
            say(f"no effect (metrics go to the console and metrics.jsonl only): trainer.logger={others}")

    def log(self, step: int, metrics: Mapping[str, float], stored: bool = True) -> None:
        if stored:  # JSON has no NaN or infinity
            self._folder.log_metrics(step, {name: value for name, value in metrics.items() if math.isfinite(value)})
        if self._to_console:
            tqdm.write(" - ".join([f"step:{step}", *(f"{name}:{value:.3f}" for name, value in metrics.items())]))
