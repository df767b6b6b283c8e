"""What a user is told when one of Ray's workers has failed."""

from ray.exceptions import RayError, RayTaskError

from verl.errors import UserError, WorkerFailure


def explained(error: RayError, worker: str) -> Exception:
    if isinstance(error, RayTaskError) and isinstance(error.cause, UserError | OSError):
        return error.cause
    verb = "failed" if isinstance(error, RayTaskError) else "died"
    return WorkerFailure(f"{worker} {verb}; the same command resumes from the last checkpoint. {error}")
