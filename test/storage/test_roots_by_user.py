import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.errors import InvalidInput
from dispatcher.storage.protocol import TransferFailed
from dispatcher.storage.roots import Roots
from dispatcher.storage.stores import Stores


@pytest.fixture
def config(tmp_path):
    (tmp_path / "data/ann").mkdir(parents=True)
    (tmp_path / "data/ann/x").touch()
    (tmp_path / "data/open").mkdir()
    (tmp_path / "data/open/link").symlink_to("../ann/x")
    roots = [
        "data",
        {"URL": "data/ann", "Users": ["ann"]},
        {"URL": "ref", "ReadOnly": True},
        {"URL": "ref", "Users": ["ann"]},
        {"URL": "private", "Users": []},
        "s3://lab",
        {"URL": "s3://lab/runs/ann", "Users": ["ann", "anne"]},
    ]
    users = {"ann": {"Token": "a" * 32}, "bob": {"Token": "b" * 32}}
    dispatch = {"StateDir": "state", "StorageRoots": roots, "Users": users}
    return parse_config({"Dispatch": dispatch}, tmp_path)


@pytest.mark.parametrize(
    "url, writing, allowed",
    [
        ("{}/data/x", True, "admin ann bob"),
        ("{}/data/ann/x", False, "admin ann"),
        ("{}/data/open/link", False, "admin ann"),
        ("{}/data", False, "admin ann"),
        ("{}/data/", True, "admin ann"),
        ("{}/ref/x", False, "admin ann bob"),
        ("{}/ref/x", True, "admin ann"),
        ("{}/private/x", False, "admin"),
        ("s3://lab/runs/anna/x", True, "admin ann bob"),
        ("s3://lab/runs/ann/x", False, "admin ann"),
        ("s3://lab/runs", False, "admin ann"),
        ("s3://lab/runs/*/x", False, "admin ann"),
        ("s3://lab/*/ann/x", False, "admin ann"),
        ("s3://lab/other/*", False, "admin ann bob"),
    ],
)
def test_who_may_use_a_url(config, tmp_path, url, writing, allowed):
    def may(user):
        try:
            return bool(Roots(config, user).check(url.format(tmp_path), writing))
        except InvalidInput:
            return False

    assert " ".join(filter(may, ["admin", "ann", "bob"])) == allowed


@pytest.mark.parametrize("path", ["data/*/x", "data/open"])
async def test_no_wildcard_or_link_in_a_folder_reaches_a_closed_root(config, tmp_path, path):
    async def parts(user):
        place = await Stores(lambda: config).locate(f"{tmp_path}/{path}", user, writing=False)
        return await place.input_parts("")

    assert await parts("ann")
    with pytest.raises((InvalidInput, TransferFailed)):
        await parts("bob")


def test_a_misspelt_user_is_warned_of(config):
    [warning] = [text for text in config.warnings if "anne" in text]
    assert "Dispatch.StorageRoots[6].Users: 'anne' is not in Dispatch.Users" in warning
