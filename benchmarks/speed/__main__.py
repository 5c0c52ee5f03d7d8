"""The step of a plain script on a slow link, and of sites through their hub. Needs root."""

from benchmarks import command
from benchmarks.speed import churn, sites, step

if __name__ == "__main__":
    command.run_missing(
        __doc__, {"step": step.TRIALS, "sites": sites.TRIALS, "churn": churn.TRIALS}
    )
