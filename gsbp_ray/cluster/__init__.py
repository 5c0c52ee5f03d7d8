"""Everything that touches Ray: the job driver, its workers, and the embedded head."""

import os

# Before Ray is imported. It would hold back a line that several workers print, even for minutes.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
