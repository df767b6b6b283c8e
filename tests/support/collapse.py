"""Settings under which the tiny task is learned and then lost: the learning rate ramps up past what it can bear."""

from statistics import fmean

from verl.runs.run_folder import read_log

from support.runs import A

COLLAPSING = f"{A}.actor.optim.lr=1.2e-2 {A}.actor.optim.lr_warmup_steps=120 trainer.total_training_steps=170".split()


def outcome(folder):
    rows = read_log(folder / "metrics.jsonl")
    rewards = [row["critic/score/mean"] for row in rows]
    means = [fmean(rewards[start : start + 5]) for start in range(len(rewards) - 4)]
    rollbacks = [event["step"] for event in read_log(folder / "events.jsonl") if event["kind"] == "rollback"]
    later = [row for row in rows if rollbacks and row["step"] > rollbacks[-1]]
    return {
        "peak": round(max(means), 3),
        "end": round(means[-1], 3),
        "collapsed": max(means) >= means[0] + 0.3 and means[-1] < max(means) / 2,
        "rollbacks": rollbacks,
        "updates_since": sum(row["actor/grad_norm"] > 0 and not row["actor/skipped_updates"] for row in later),
        "skipped": sum(row.get("actor/skipped_updates", 0) for row in rows),
    }
