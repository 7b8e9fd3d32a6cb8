"""Feeds what happens in the pool to the policies that share it among users."""

from dispatcher.config.schema import Config
from dispatcher.model.container import Container
from dispatcher.scheduler.policy.backlog import Backlog
from dispatcher.scheduler.policy.fairness import Quota, Shares, Standing
from dispatcher.scheduler.tenancy import isolation
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

USUAL_AGING_S = 3600.0


class Sharing:
    """With no `Dispatch.Users` it keeps no accounts."""

    def __init__(self, config: Config) -> None:
        self.shares = Shares()
        self.holds: dict[str, str] = {}
        """By user: why none of their work may start."""
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        dispatch = config.dispatch
        self.shares.users = dispatch.users
        self.isolates = dispatch.isolation == "user"
        usual_s = USUAL_AGING_S if dispatch.users else 0.0
        self._aging_s = usual_s if dispatch.aging_s is None else dispatch.aging_s
        self._limited = {
            name
            for name, user in dispatch.users.items()
            if user.max_vcpus is not None or user.max_gpus is not None
        }

    # Accounts

    def hold(self, user: str, reason: str | None) -> bool:
        """Returns whether that is news."""
        before = self.holds.pop(user, None)
        if reason:
            self.holds[user] = reason
        return reason != before

    def aging_offset(self, container: Container) -> float:
        return container.created_at / self._aging_s if self._aging_s else 0.0

    def quota(self, user: str) -> Quota | None:
        bound = user in self._limited or user in self.holds
        return Quota(user, self.shares, self.holds) if bound else None

    def standing(self, user: str) -> Standing:
        return self.shares.standing(user, now()) if self.shares.users else Standing()

    def changed(self, container: Container, backlog: Backlog) -> bool:
        """Before the backlog hears of it. Returns whether its owner's limits may allow more."""
        if not self.shares.users:
            return False
        user = container.owner
        if container.runnable and user not in backlog.owners:
            self.shares.joins(user, backlog.owners, now())
        return user in self._limited and user in backlog.owners

    def ended(self, run: Run) -> bool:
        """Returns whether its owner's limits now allow more."""
        return self.shares.ended(run.attempt_id, now()) in self._limited

    def placed(self, run: Run, user: str) -> None:
        if self.shares.users:
            self.shares.takes_turn(user, now())
            self.count(run, user)

    def count(self, run: Run, user: str) -> None:
        """May be repeated, as when the run's size has changed."""
        if self.shares.users and run.stage is not Stage.OVER:
            self.shares.runs(run.attempt_id, user, run.need, now())

    # Isolation

    def user_of(self, worker: Worker) -> str | None:
        return isolation.user_of(worker) if self.isolates else None

    def assign(self, worker: Worker, user: str | None) -> None:
        if worker.record.user != (user := user if self.isolates else None):
            worker.assign_to(user)

    def found(self, run: Run, user: str) -> None:
        """A crash may have come between the attempt's commit and the instance's."""
        if run.worker.record.user != user:
            run.worker.assign_to(None)
