"""Episodes that run while the driver trains, and that borrow an engine whenever there is one."""

import sys
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace

from verl.errors import stalled
from verl.protocol import DataProto
from verl.workers.actor_rollout import ActorRollout
from verl.workers.rollout.event_loop import EventLoop
from verl.workers.rollout.relay import Relay
from verl.workers.rollout.single_turn import RunEpisode, run_episodes


class BackgroundEpisodes:
    def __init__(self, actor_rollout: ActorRollout, loop: EventLoop, timeout: float, overlapping: bool) -> None:
        """Unless batches are `overlapping`, each ends before the next begins, and so can be paced."""
        self._actor_rollout, self._loop = actor_rollout, loop
        self._timeout, self._overlapping = timeout, overlapping
        self._borrowed: ExitStack | None = None
        self._started = 0  # groups
        self.relay = Relay(interruptible=overlapping)
        actor_rollout.reclaim = self.pause

    def start(self, prompts: DataProto, run_episode: RunEpisode) -> list[Future[None]]:
        """A future for each group."""
        groups, settings = prompts.groups(), prompts.meta_info["turn_settings"]
        settings = replace(settings, earlier_groups=self._started, paced=settings.paced and not self._overlapping)
        self._started += len(groups)

        def start(part: DataProto) -> Future[None]:
            return self._loop.start(run_episodes(self.relay, part, run_episode))

        if settings.paced:
            return [start(DataProto(prompts.trajectories, {"turn_settings": settings}))] * len(groups)
        return [start(DataProto([*group], {"turn_settings": settings})) for group in groups]

    def resume(self) -> None:
        if self._borrowed is None:
            borrowed = ExitStack()
            engine = borrowed.enter_context(self._actor_rollout.sampling())
            self._borrowed = borrowed
            self._loop.run(self.relay.resume(engine))

    def pause(self) -> None:
        if self._borrowed is not None:
            try:
                self._loop.run(self.relay.pause(), self._timeout)
            except TimeoutError:
                raise stalled("the sampler has not paused", self._timeout) from None
            borrowed, self._borrowed = self._borrowed, None
            borrowed.close()

    def wait(self, futures: Collection[Future[None]]) -> None:
        """Until one of them has ended. Long episodes may take any time, as long as their turns keep ending."""
        turns = self.relay.turns
        while not wait(futures, self._timeout, FIRST_COMPLETED).done:
            if turns == self.relay.turns:
                raise stalled("no turn has ended", self._timeout)
            turns = self.relay.turns

    def close(self) -> None:
        """Cancel all episodes, and give the engine back. Its owner learns of the failure that is being handled."""
        self._loop.stop()
        borrowed, self._borrowed = self._borrowed, None
        if borrowed is not None:
            borrowed.__exit__(*sys.exc_info())
