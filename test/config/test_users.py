from pathlib import Path

import pytest

from dispatcher.config.dump import dump_config
from dispatcher.config.load import parse_config
from dispatcher.model.errors import InvalidInput

SECRET = "s3cret" * 6


def parse(users, admin="a" * 32, **dispatch):
    body = {"ManagementToken": admin, "Dispatch": {"Users": users} | dispatch}
    return parse_config(body, Path("/nonexistent"))


def test_a_token_is_never_shown():
    config = parse({"ann": {"Token": SECRET, "MaxGPUs": 0}})
    dump = dump_config(config)
    assert dump["Dispatch"]["Users"]["ann"]["MaxGPUs"] == 0
    assert SECRET not in f"{dump} {config!r}"


@pytest.mark.parametrize(
    ("users", "words"),
    [
        ({"ann": {"Token": SECRET}}, "Users.ann.Token: is the same as ManagementToken"),
        ({"ann": {"Token": "x"}, "bob": {"Token": "x"}}, "bob.Token: is the same as that of ann"),
        ({"Admin": {}}, "whoever has ManagementToken"),
        ({"a b": {}}, "the key must be up to 63"),
        ({"ann": {"Share": 0}}, "Users.ann.Share"),
        ({"ann": {"MaxVCPUs": -1}}, "Users.ann.MaxVCPUs"),
    ],
)
def test_bad_users_are_refused(users, words):
    with pytest.raises(InvalidInput, match=words) as error:
        parse(users, admin=SECRET)
    assert SECRET not in str(error.value)


def test_isolation_is_refused_with_the_arvados_queue():
    with pytest.raises(InvalidInput, match="Isolation: cannot tell"):
        parse({}, Queue="arvados", Isolation="User")
