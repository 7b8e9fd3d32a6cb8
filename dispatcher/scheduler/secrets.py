"""Gives a job its secrets at the last moment, so that only the start request holds them."""

from dataclasses import replace

from dispatcher.config.schema import Config
from dispatcher.config.secret_files import Unreadable, read_secrets
from dispatcher.model.container import Outcome, Result
from dispatcher.worker.node import Job
from dispatcher.worker.run import Run


async def with_secrets(job: Job, run: Run, config: Config) -> Job:
    """End the run if one cannot be read."""
    secrets = config.dispatch.secrets.items()
    files = {name: secret.file for name, secret in secrets if secret.is_open_to(job.owner)}
    try:
        return replace(job, secrets=await read_secrets(job.spec.secrets, files))
    except Unreadable as error:
        run.end(Result(Outcome.START_FAILED, message=str(error)))
        return job
