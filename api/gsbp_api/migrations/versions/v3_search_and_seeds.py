"""A job's name as a search compares it, and the seeds that were added to a comparison."""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("comparisons", sa.Column("added_seeds", sa.JSON))
    op.add_column("jobs", sa.Column("searchable", sa.Text))
    jobs = sa.table("jobs", sa.column("id"), sa.column("name"), sa.column("searchable"))
    connection = op.get_bind()
    for job_id, name in connection.execute(sa.select(jobs.c.id, jobs.c.name)).all():
        text = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        connection.execute(jobs.update().where(jobs.c.id == job_id).values(searchable=text))
