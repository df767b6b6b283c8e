"""The files of a run, checkpoints aside: `config.yaml`, `metrics.jsonl` and `trajectories/`."""

import itertools
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from retrieval.files import UserError, atomic_file, require_writable_folder, write_jsonl
from verl.config import Config, load_config
from verl.config.loader import to_yaml
from verl.trajectory import Trajectory
from verl.utils.console import say
from verl.utils.hub import LATEST


class RunFolder:
    """Creating one only looks at the folder. Nothing is written before `start`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.trainer.default_local_dir).expanduser()
        require_writable_folder(self.path)
        if "working_dir_files" in self.path.resolve().parts:
            raise UserError(
                f"{self.path} would be in the Ray job's temporary copy of the code, and be deleted with it: "
                "set trainer.default_local_dir to an absolute path that all nodes share"
            )
        self._metrics = self.path / "metrics.jsonl"
        self.latest_step = self._read_latest_step()
        if config.trainer.val_only and (self.latest_step or self._metrics.exists()):
            say(
                f"scoring {config.actor_rollout_ref.model.path}, not this folder's run; for one of its checkpoints, "
                f"set actor_rollout_ref.model.path={self.path / 'global_step_N'}"
            )
            self.path = self._unused_subfolder("val_only")  # another model's scores stay out of this run's record
            self._metrics, self.latest_step = self.path / "metrics.jsonl", 0
        if self.latest_step and config.trainer.resume_mode == "disable":
            raise UserError(
                f"{self.path} already holds a run: set trainer.resume_mode=auto to continue it, "
                "or choose another trainer.default_local_dir"
            )
        if self.latest_step:
            self._refuse_another_model()
        self.resume_from = self.checkpoint(self.latest_step) if self.latest_step else None
        if config.trainer.resume_mode == "resume_path":
            self.resume_from = self._named_checkpoint()
        self.resumed_step = _step_of(self.resume_from) if self.resume_from else 0

    def checkpoint(self, step: int) -> Path:
        return self.path / f"global_step_{step}"

    def mark_latest(self, step: int) -> None:
        with atomic_file(self.path / LATEST) as file:
            file.write_text(str(step))
        self.latest_step = step
        if keep := self._config.trainer.max_actor_ckpt_to_keep:
            steps = sorted(each for path in self.path.iterdir() if 0 < (each := _step_of(path)) <= step)
            for old in steps[:-keep]:
                shutil.rmtree(self.checkpoint(old))

    def start(self) -> None:
        """Save the configuration, and set aside the metrics of steps that no checkpoint covers."""
        saved, text = self.path / "config.yaml", to_yaml(self._config).encode()
        earlier = self.path / f"config.until_step_{self.latest_step}.yaml"
        if self.latest_step and saved.exists() and saved.read_bytes() != text and not earlier.exists():
            shutil.copyfile(saved, earlier)
        with atomic_file(saved) as file:
            file.write_bytes(text)
        if not self._metrics.exists():
            return
        lines = self._metrics.read_text(encoding="utf-8").splitlines()
        kept = []
        for line in lines:
            with suppress(ValueError):  # a killed run can leave half a line
                record = json.loads(line)
                if self.latest_step and record["step"] <= self.latest_step:
                    kept.append(record)
        if len(kept) < len(lines):
            with (self.path / "metrics.abandoned.jsonl").open("a", encoding="utf-8") as abandoned:
                abandoned.writelines(f"{line}\n" for line in lines[len(kept) :])
            write_jsonl(self._metrics, kept)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def save_trajectories(self, split: str, step: int, trajectories: Sequence[Trajectory]) -> None:
        if kept := trajectories[: self._config.trainer.max_saved_trajectories]:
            file = self.path / "trajectories" / f"{split}_step_{step:06d}.jsonl"
            write_jsonl(file, (trajectory.to_json(step) for trajectory in kept))

    def _named_checkpoint(self) -> Path:
        path = Path(self._config.trainer.resume_from_path or "").expanduser()
        if not _step_of(path) or not (path / "state").is_dir():
            raise UserError(
                f"trainer.resume_from_path={path} is not a checkpoint: name a global_step_N folder with state/"
            )
        if self.latest_step and path.resolve() != self.checkpoint(self.latest_step).resolve():
            raise UserError(
                f"{self.path} has a run of its own, up to step {self.latest_step}: set trainer.resume_mode=auto to "
                f"continue it, or choose another trainer.default_local_dir to go on from {path}"
            )
        return path

    def _refuse_another_model(self) -> None:
        """The checkpoint would replace its weights unseen, while it stayed the reference."""
        if not (self.path / "config.yaml").exists():
            return
        saved = load_config([f"--config-path={self.path}", "--config-name=config"])
        before, now = (config.actor_rollout_ref.model.path for config in (saved, self._config))
        if Path(before).expanduser().resolve() != Path(now).expanduser().resolve():
            raise UserError(
                f"{self.path} holds a run that started from {before}, not {now}: choose another "
                "trainer.default_local_dir (or, if the model has only moved, correct its path in config.yaml there)"
            )

    def _unused_subfolder(self, name: str) -> Path:
        return next(path for number in itertools.count(1) if not (path := self.path / f"{name}_{number}").exists())

    def _read_latest_step(self) -> int:
        file = self.path / LATEST
        if not file.is_file():
            return 0
        text = file.read_text(errors="replace").strip()
        if not text.isdecimal() or not self.checkpoint(int(text)).is_dir():
            raise UserError(f"{file} names no checkpoint in its folder: write the N of a global_step_N folder there")
        return int(text)


def _step_of(checkpoint: Path) -> int:
    match = re.fullmatch(r"global_step_(\d+)", checkpoint.name)
    return int(match[1]) if match else 0
