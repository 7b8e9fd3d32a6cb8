import pytest

from crunch_run import images
from crunch_run.images import pulling, stores
from crunch_run.state.directory import Directory
from test.crunch_run.images.front import Front


class Puller:
    """One node's images, with a record of the engine's commands."""

    def __init__(self, path, program, monkeypatch):
        self.directory = Directory(str(path))
        self.directory.prepare()
        self.program = program
        self.commands = []
        self.after_command = lambda: None
        run = stores.run

        def recorded(program, arguments, *rest):
            self.commands.append(arguments)
            reply = run(program, arguments, *rest)
            self.after_command()
            return reply

        monkeypatch.setattr(stores, "run", recorded)
        monkeypatch.setattr(pulling, "FIRST_PAUSE_S", 0.01)

    @property
    def pulls(self):
        return sum("pull" in command for command in self.commands)

    def ensure(self, image, interrupted=lambda: False, **settings):
        return images.ensure(self.directory, self.program, image, settings, interrupted)

    def evict(self):
        return images.evict(self.directory, self.program)


@pytest.fixture
def puller(engine, tmp_path, monkeypatch):
    return Puller(tmp_path / "node", images.Program(*engine), monkeypatch)


@pytest.fixture
def front(registry):
    with Front(registry) as front:
        yield front
