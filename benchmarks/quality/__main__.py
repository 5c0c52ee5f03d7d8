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
)

if __name__ == "__main__":
    suites = images, language, chat, different_data, site_data, all_bytes, plans, methods
    command.run_missing(__doc__, {s.__name__.rpartition(".")[2]: s.TRIALS for s in suites})
