"""The indexes of TES tasks and of users' work. No earlier container is either."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "task_terms",
        sa.Column("block", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column(
            "term", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True
        ),
        sa.Column("sequence", sa.BigInteger, primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )

    of_a_user = sa.text("owner <> 'admin'")
    on_postgres = op.get_bind().dialect.name == "postgresql"
    name = sa.text("substr(name, 1, 200)" if on_postgres else "name")
    for index, table, columns in (
        ("containers_by_owner", "containers", ["state"]),
        ("containers_by_owner_and_name", "containers", [name, "state"]),
        ("submissions_by_owner", "submissions", []),
    ):
        keys = ["owner", *columns, "sequence"]
        op.create_index(index, table, keys, sqlite_where=of_a_user, postgresql_where=of_a_user)
