"""The time and the memory that the codec, a hub and the service take. It reads no data."""

from benchmarks import command
from benchmarks.cost import codec, corpus, host, hub_load, memory, script_job, startup, worker_state

if __name__ == "__main__":
    suites = codec, host, memory, worker_state, corpus, hub_load, startup, script_job
    command.run_missing(__doc__, {s.__name__.rpartition(".")[2]: s.TRIALS for s in suites})
