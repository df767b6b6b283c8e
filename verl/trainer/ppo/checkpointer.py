"""The one place where a run's state is saved and restored."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch.distributed.checkpoint as dcp

from retrieval.files import UserError, atomic_directory, read_versioned_json, write_json
from verl.utils.agent_settings import write_agent_settings
from verl.utils.run_folder import RunFolder
from verl.workers.worker_group import WorkerGroup

FORMAT_VERSION = 1


class Stateful(Protocol):
    """A part of the driver whose state is JSON."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpointer:
    """Data order and random numbers follow from the seed and the step, so the step is all that they need saved."""

    def __init__(
        self, folder: RunFolder, workers: WorkerGroup, parts: Mapping[str, Stateful], agent_settings: dict[str, Any]
    ) -> None:
        self._folder, self._workers, self._parts, self._agent_settings = folder, workers, parts, agent_settings

    def save(self, step: int) -> None:
        """Write `global_step_N`. A resume takes it only once the run folder marks it as the latest."""
        path = self._folder.checkpoint(step)
        with _explained(f"cannot save {path}: check the free space on its disk"), atomic_directory(path) as draft:
            for role in self._workers.learners:
                self._workers.save_pretrained(role, draft / role)
            write_agent_settings(draft / "actor", self._agent_settings)
            dcp.save(self._workers.state_dict(), checkpoint_id=draft / "state", no_dist=True)
            parts = {name: part.state_dict() for name, part in self._parts.items()}
            write_json(draft / "state" / "trainer.json", {"format_version": FORMAT_VERSION, "step": step, **parts})

    def restore(self, step: int) -> None:
        path = self._folder.checkpoint(step) / "state"
        saved = read_versioned_json(path / "trainer.json", FORMAT_VERSION)
        for name, part in self._parts.items():
            part.load_state_dict(saved[name])
        state = self._workers.state_dict()
        with _explained(
            f"cannot resume from {path}, which is damaged or belongs to another model or algorithm: "
            "choose another trainer.default_local_dir"
        ):
            dcp.load(state, checkpoint_id=path, no_dist=True)
        self._workers.load_state_dict(state)


@contextmanager
def _explained(message: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # one process is meant
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            raise UserError(f"{message} ({cause})") from None
        except OSError as error:
            raise UserError(f"{message} ({error})") from None
