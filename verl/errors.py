"""What a user is told when a command cannot continue. The retriever installs alone, so it defines what both share."""

from retrieval.files.errors import NewerFormat, UserError, exit_on_user_error, require_package

__all__ = ["NewerFormat", "UserError", "WorkerFailure", "exit_on_user_error", "require_package", "stalled"]


class WorkerFailure(UserError):
    """A worker or an engine has failed, and the run cannot continue."""

    exit_status = 1


def stalled(problem: str, seconds: float) -> WorkerFailure:
    return WorkerFailure(
        f"{problem} for {seconds:g} s, so a sampler or a tool has stalled; the same command resumes from the last "
        "checkpoint. If it is only slow, raise actor_rollout_ref.rollout.timeout."
    )
