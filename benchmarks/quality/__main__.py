"""Quality against dense training, with paired seeds."""

from benchmarks import command
from benchmarks.quality import (
    all_bytes,
    chat,
    different_data,
    images,
    language,
    methods,
    plans,
    site_data,
    site_shards,
)

if __name__ == "__main__":
    suites = (
        images,
        language,
        chat,
        different_data,
        site_data,
        site_shards,
        all_bytes,
        plans,
        methods,
    )
    command.run_missing(__doc__, {s.__name__.rpartition(".")[2]: s.TRIALS for s in suites})
