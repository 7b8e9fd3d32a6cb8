"""What `from` and reuse look up, and the notices. No earlier container has any of it."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "manifests",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("part", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("files", sa.Text, nullable=False),
    )
    op.create_table(
        "manifest_holders",
        sa.Column("sequence", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("digest", sa.Text, primary_key=True),
    )
    op.create_index("manifest_holders_by_digest", "manifest_holders", ["digest"])

    op.add_column("submissions", sa.Column("notify", sa.Text))
    op.create_table(
        "notices",
        sa.Column("submission", sa.Text, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
    )

    op.create_table(
        "successes",
        sa.Column("term", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "image_digests",
        sa.Column("tag", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("seen_at", sa.Double, nullable=False),
    )
