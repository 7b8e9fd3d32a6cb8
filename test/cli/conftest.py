import pytest

from test.support.daemon import Daemon


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CRUNCH_DISPATCH_URL", raising=False)
        patch.delenv("CRUNCH_DISPATCH_TOKEN", raising=False)
        daemon = Daemon(tmp_path_factory.mktemp("daemon"))
        try:
            yield daemon
            daemon.clear()
        finally:
            daemon.process.kill()
            daemon.process.wait()
