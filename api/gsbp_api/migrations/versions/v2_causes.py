"""The cause beside a job's reason, and the stop that was asked for."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("cause", sa.String(32)))
    op.add_column("jobs", sa.Column("stop", sa.String(32)))
