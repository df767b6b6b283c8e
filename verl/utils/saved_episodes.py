"""Finding and reading what a run or an evaluation has saved of its episodes."""

from pathlib import Path
from typing import Any

from retrieval.files import NewerFormat, UserError, read_records, read_versioned_json
from verl.trajectory import FORMAT_VERSION, Trajectory

SUMMARY, EPISODES = "summary.json", "trajectories.jsonl"  # in an evaluation's folder
SUMMARY_VERSION = 1
RUN_EPISODES = "trajectories"  # in a run's folder


def read_summary(folder: Path) -> dict[str, Any]:
    return read_versioned_json(folder / SUMMARY, SUMMARY_VERSION)


def step_file(run: Path, split: str, step: int) -> Path:
    return run / RUN_EPISODES / f"{split}_step_{step:06d}.jsonl"


def step_files(run: Path, split: str = "*") -> list[Path]:
    """`run` may also be its folder of episodes."""
    return sorted(file for folder in (run, run / RUN_EPISODES) for file in folder.glob(f"{split}_step_*.jsonl"))


def step_in(file: Path) -> int:
    """Of a run's file of episodes; 0 for any other."""
    number = file.stem.rpartition("_step_")[2]
    return int(number) if number.isdecimal() else 0


def read_episodes(path: Path) -> dict[Path, list[Trajectory]]:
    """By file: the one named, an evaluation's, or those of a run's training steps."""
    path = path.expanduser()
    files = [*path.glob(EPISODES), *step_files(path, "train")] if path.is_dir() else [path]
    episodes = {file: found for file in files if (found := read_episode_file(file))}
    if not episodes:
        raise UserError(f"{path} holds no saved episodes: name a run's folder, an evaluation's, or one of their files")
    return episodes


def validation_file(path: Path) -> Path:
    """The file named, an evaluation's, or that of a run's last validation."""
    if not path.is_dir():
        return path
    if not (files := [*step_files(path, "val"), *path.glob(EPISODES)]):
        raise UserError(
            f"{path} holds no evaluated episodes: name the --out of `search-r1 eval`, or a run that validated"
        )
    return files[-1]


def read_episode_file(file: Path) -> list[Trajectory]:
    episodes = []
    for record in read_records(file):
        try:
            if record.fields["format_version"] > FORMAT_VERSION:
                raise NewerFormat(record.where)
            episodes.append(Trajectory.from_json(record.fields))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise UserError(f"{record.where} is not a saved episode: name a file that train or eval wrote") from None
    return episodes
