"""The training loop. Plain RL and search RL differ in one place: how a trajectory is made."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from verl.config import Config
from verl.config.budget import last_step
from verl.engine import Sampling
from verl.episodes.trajectory import Episode
from verl.protocol import DataProto
from verl.runs.run_folder import RunFolder
from verl.trainer.checkpointer import Stateful
from verl.trainer.parts import TrainerParts
from verl.trainer.ppo.curriculum import Curriculum
from verl.trainer.ppo.group_queue import GroupQueue
from verl.trainer.ppo.step_batch import Round, StepBatch
from verl.trainer.ppo.updates import Updater
from verl.trainer.supervisor import Supervisor
from verl.utils.reward_manager import RewardManager
from verl.workers.rollout.single_turn import QUEUE

RewardFunction = Callable[[Sequence[Episode], int], None]  # sets each trajectory's reward, at a step


class RayPPOTrainer:
    def __init__(
        self, config: Config, parts: TrainerParts, folder: RunFolder, reward_fn: RewardFunction | None = None
    ) -> None:
        self.config = config
        self.actor_rollout_wg = parts.actor_rollout
        self.generation_manager = parts.manager
        self._budget = parts.workers.budget
        search = parts.manager.deeper_search(config.reward_model.search.depth)
        read = parts.manager.reader.read if parts.manager.reader else None
        rewards = RewardManager(config, parts.workers.compute_beliefs, search, read, folder.path)
        self.reward_fn = reward_fn or rewards
        self._curriculum = Curriculum(config, parts.train_questions)
        self.total_steps = last_step(config, self._curriculum.per_epoch)
        self._updater = updater = Updater(
            config, self._budget, parts.workers, self.total_steps, parts.manager.tokenizer
        )
        state: dict[str, Stateful] = {"kl": updater.kl_controller, "curriculum": self._curriculum, "rewards": rewards}
        self._queue = None
        if config.trainer.v1.is_async:
            state["queue"] = self._queue = GroupQueue(config, parts, self._curriculum, self.total_steps)
        on_rollback = self._queue.empty if self._queue else None
        self._supervisor = Supervisor(config, parts, folder, updater.schedule, rewards, state, on_rollback)

    def fit(self) -> None:
        with self._supervisor.running() as steps, self._queue.running() if self._queue else nullcontext():
            for step_state in steps:
                batch = StepBatch(self._curriculum, self.config, step_state, self._queue)
                with self._supervisor.sampling(step_state):
                    for request in batch.requests():  # once, unless groups are replaced
                        with step_state.timing("data"):
                            prompts = self._prompts(request)
                        with step_state.timing("gen"):
                            if not self.config.do_search:
                                rollouts = self.actor_rollout_wg.generate_sequences(prompts)
                            else:
                                rollouts = self.generation_manager.run_llm_loop(prompts)
                        with step_state.timing("reward"):
                            self.reward_fn(rollouts.episodes, step_state.step)
                        batch.add(rollouts)
                    data = batch.for_training()

                self._updater.compute_advantages(data, step_state)
                if self.config.uses_critic:
                    self._updater.update_critic(data, step_state)
                if self._updater.schedule.trains_actor(step_state.step):
                    self._updater.update_actor(data, step_state)

                self._curriculum.observe(batch.all_rounds)
                self._curriculum.recycle(step_state.step, batch.all_rounds, self._queue.owed if self._queue else ())
                step_state.describe(batch.first_round, data, self._budget, self.actor_rollout_wg.workers.usage())
                if self._queue:
                    self._queue.end_step(data)
                self._supervisor.end_step(step_state, batch.all_rounds)

    def _prompts(self, request: Round) -> DataProto:
        config, rollout = self.config, self.config.actor_rollout_ref.rollout
        prompts = self.generation_manager.make_prompts(
            request.questions,
            Sampling(rollout.temperature, rollout.top_p, rollout.top_k),
            request.seed,
            self._budget.group_size,
            config.algorithm.branching if config.branches else None,
            with_greedy=config.algorithm.adv_estimator == "remax",
        )
        if self._queue:
            prompts.meta_info[QUEUE] = partial(self._queue.exchange, request.groups)
        elif isinstance(self.reward_fn, RewardManager):
            prompts.meta_info["on_group"] = self.reward_fn.group_scorer()
        return prompts
