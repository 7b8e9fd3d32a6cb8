import pytest

from dispatcher.client.discovery import locator
from dispatcher.client.errors import Denied
from dispatcher.client.transport import ServerAddress
from dispatcher.config.load import load_config
from dispatcher.config.paths import default_state_dir
from dispatcher.model.errors import InvalidInput

URL = "http://127.0.0.1:1"
TOKEN = "0123456789" * 4


def announce(state_dir):
    state_dir.mkdir(parents=True)
    (state_dir / "url").write_text(URL + "\n")
    (state_dir / "token").write_text("generated\n")


@pytest.mark.parametrize(
    "text",
    [
        f"ManagementToken: {TOKEN}",
        f"ManagementToken: ' {TOKEN} '\nDispatch: {{StateDir: a/../b}}",
        f"ManagementToken: {TOKEN}\nDispatch: {{StateDir: ~/state}}",
        f"Clusters:\n zzzzz: {{ManagementToken: {TOKEN}, Dispatch: {{StateDir: 'file://s'}}}}",
    ],
)
def test_the_quick_reading_of_a_config_agrees_with_the_servers(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = tmp_path / "config.yaml"
    path.write_text(text)
    config = load_config(path)
    announce(config.dispatch.state_dir)
    assert locator(path)() == ServerAddress(URL, config.management_token)


def test_a_generated_token_goes_only_to_its_own_server(monkeypatch):
    announce(default_state_dir())
    assert locator(None)() == ServerAddress(URL, "generated")
    monkeypatch.setenv("CRUNCH_DISPATCH_URL", "http://127.0.0.1:2")
    with pytest.raises(Denied, match="CRUNCH_DISPATCH_TOKEN"):
        locator(None)
    monkeypatch.setenv("CRUNCH_DISPATCH_TOKEN", "given")
    assert locator(None)() == ServerAddress("http://127.0.0.1:2", "given")


@pytest.mark.parametrize("url", ["localhost:9006", "http://", "http://a:b", "http://[", "ftp://a"])
def test_a_malformed_url_is_refused(url, monkeypatch):
    monkeypatch.setenv("CRUNCH_DISPATCH_URL", url)
    with pytest.raises(InvalidInput, match="must look like"):
        locator(None)
