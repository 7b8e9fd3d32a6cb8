"""What every driver must do. Subclass DriverContract, and supply the fixture `subject`."""

import asyncio
import inspect
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import asyncssh
import pytest

from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers.protocol import Driver, Order, Status
from dispatcher.model.instance_type import InstanceType
from dispatcher.worker.tags import token_of

PUBLIC_KEY = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()
SET, TOKEN = "ArvadosInstanceSetID", "ArvadosInstanceSecretHash"
TYPE, INTENT = "ArvadosInstanceType", "ArvadosIdleBehavior"
AT_ONCE = 4
"""The cloud must have room for this many instances."""

AWKWARD = {
    "Spaces": "two  words",
    "Quotes": """it's "$HOME" `id` \\n""",
    "Markup": "<a>&amp;%41+{x}",
    "Separators": "a=b,c;d:e/f",
    "Letters": "Zürich 東京",
    "Number": "010",
    "Long": "x" * 255,
}
WAITING_EVENTS = {"socket.connect", "socket.getaddrinfo", "subprocess.Popen"}


@dataclass
class Subject:
    driver: Driver
    instance_type: InstanceType
    settings: CloudSettings
    reopen: Callable[[], Driver]
    """Makes a second driver on the same cloud. The suite closes it."""
    patience_s: float = 60.0
    """How long a listing may lag, or a destroy take."""
    uses_ssh: bool = True


class Customer:
    """Buys under an instance set of its own, and gives everything back."""

    def __init__(self, subject):
        self.subject = subject
        self.driver = subject.driver
        self.ours = {SET: secrets.token_hex(16)}
        self._bought = []
        self._reopened = []

    def order(self, **tags):
        kind, secret = self.subject.instance_type, secrets.token_hex(16)
        token = token_of(secret)
        tags = {**self.ours, TYPE: kind.name, INTENT: "run", TOKEN: token, **tags}
        return Order(kind, tags, token, secret, PUBLIC_KEY, self.subject.settings)

    async def create(self, order=None):
        instance = await self.driver.create(order or self.order())
        self._bought.append(instance.id)
        return instance

    async def restart(self):
        await self.driver.close()
        driver = self.subject.reopen()
        self.driver = await driver if inspect.isawaitable(driver) else driver
        self._reopened.append(self.driver)

    async def poll(self, ask, is_expected):
        async with asyncio.timeout(self.subject.patience_s):
            while not is_expected(answer := await ask()):
                await asyncio.sleep(0.1)
        return answer

    async def listed(self, *instances, tags=None):
        """The first listing that has all of these, by id."""
        wanted = {instance.id for instance in instances}
        found = await self.poll(
            lambda: self.driver.instances(tags or self.ours),
            lambda found: wanted <= {instance.id for instance in found},
        )
        by_id = {instance.id: instance for instance in found}
        assert len(by_id) == len(found), "an instance is listed twice"
        return by_id

    async def looked_up(self, instance, is_expected=lambda found: True):
        return await self.poll(
            lambda: self.driver.lookup(instance.id), lambda found: found and is_expected(found)
        )

    async def destroy(self, instance_id):
        async def again():
            await self.driver.destroy(instance_id)
            return await self.driver.lookup(instance_id)

        await self.poll(again, lambda found: found is None or found.status is Status.TERMINATED)

    async def leave(self):
        await asyncio.gather(*map(self.destroy, self._bought))
        for driver in self._reopened:
            await driver.close()


def bears(instance, tags):
    return {key: instance.tags.get(key) for key in tags} == dict(tags)


class WaitWatcher:
    """An audit hook cannot be removed, so there is one, and it is idle between tests."""

    seen = None

    def note(self, event, args):
        # While idle it reads no global: it is still called at exit, when they have been cleared.
        if (
            self.seen is not None
            and event in WAITING_EVENTS
            and asyncio._get_running_loop()
            and (event != "socket.connect" or args[0].getblocking())
        ):
            self.seen.append(event)


watcher = WaitWatcher()
sys.addaudithook(watcher.note)


class DriverContract:
    @pytest.fixture
    async def customer(self, subject):
        customer = Customer(subject)
        yield customer
        await customer.leave()

    async def test_an_instance_has_its_tags_from_the_first_moment(self, customer):
        order = customer.order()
        made = await customer.create(order)
        for seen in (made, await customer.looked_up(made), (await customer.listed(made))[made.id]):
            assert bears(seen, order.tags)
            assert (seen.id, seen.status) == (made.id, Status.ALIVE)
            assert seen.provider_type == order.instance_type.provider_type

    async def test_an_instance_gets_an_endpoint_whose_host_can_be_proven(self, customer, subject):
        made = await customer.create()
        at = (await customer.looked_up(made, lambda found: found.endpoint)).endpoint
        assert at.host and at.port and at.user and at.directory
        assert bool(at.host_key or at.secret_path or at.known_hosts) == subject.uses_ssh

    async def test_a_listing_needs_every_tag_to_match_exactly(self, customer):
        red = await customer.create(customer.order(Colour="red"))
        other = await customer.create(customer.order(Colour="reddish"))
        plain = await customer.create()
        assert len(await customer.listed(red, other, plain)) == 3
        assert list(await customer.listed(red, tags=customer.ours | {"Colour": "red"})) == [red.id]
        assert not await customer.driver.instances(customer.ours | {"Colour": "blue"})

    async def test_the_instances_of_others_are_unseen_and_unharmed(self, customer):
        other_set = {SET: customer.ours[SET] + "0"}
        theirs = await customer.create(customer.order(**other_set))
        ours = await customer.create()
        await customer.listed(theirs, tags=other_set)
        assert list(await customer.listed(ours)) == [ours.id]
        await customer.destroy(ours.id)
        assert (await customer.looked_up(theirs)).status is Status.ALIVE

    async def test_a_second_driver_finds_and_destroys_what_the_first_made(self, customer):
        order = customer.order()
        made = await customer.create(order)
        await customer.restart()
        found = (await customer.listed(made))[made.id]
        assert bears(found, order.tags)
        assert (found.provider_type, found.status) == (made.provider_type, Status.ALIVE)
        await customer.destroy(made.id)
        await customer.poll(lambda: customer.driver.instances(customer.ours), lambda all: not all)

    async def test_set_tags_merges_and_lasts(self, customer):
        order = customer.order()
        made = await customer.create(order)
        await customer.listed(made)
        change = {INTENT: "hold", "Added": "later"}
        await customer.driver.set_tags(made.id, change)
        await customer.restart()
        found = await customer.looked_up(made, lambda found: bears(found, change))
        assert bears(found, {**order.tags, **change})
        await customer.listed(made, tags=customer.ours | change)

    async def test_destroy_may_be_repeated_and_its_id_is_then_unknown(self, customer):
        made = await customer.create()
        await customer.listed(made)
        await asyncio.gather(customer.driver.destroy(made.id), customer.driver.destroy(made.id))
        await customer.destroy(made.id)
        await customer.poll(lambda: customer.driver.instances(customer.ours), lambda all: not all)
        await customer.restart()
        await customer.driver.destroy(made.id)
        found = await customer.driver.lookup(made.id)
        assert found is None or found.status is Status.TERMINATED

    async def test_an_id_that_never_was_is_not_found_and_may_be_destroyed(self, customer):
        made = await customer.create()
        # Of the cloud's own shape, or it may be refused as malformed.
        unknown = made.id[:-1] + ("1" if made.id.endswith("0") else "0")
        assert await customer.driver.lookup(unknown) is None
        await customer.driver.destroy(unknown)
        assert (await customer.looked_up(made)).status is Status.ALIVE

    async def test_an_id_is_never_used_again(self, customer):
        first = await customer.create()
        await customer.destroy(first.id)
        await customer.restart()
        second = await customer.create()
        assert second.id != first.id
        await customer.driver.destroy(first.id)
        assert (await customer.looked_up(second)).status is Status.ALIVE

    async def test_creates_may_overlap(self, customer):
        orders = [customer.order() for _ in range(AT_ONCE)]
        made = await asyncio.gather(*map(customer.create, orders))
        listed = await customer.listed(*made)
        assert len(listed) == AT_ONCE
        assert [listed[one.id].tags[TOKEN] for one in made] == [order.token for order in orders]
        found = [await customer.looked_up(one, lambda found: found.endpoint) for one in made]
        assert len({(one.endpoint.host, one.endpoint.port) for one in found}) == AT_ONCE

    async def test_awkward_tag_values_come_back_as_given(self, customer):
        made = await customer.create(customer.order(**AWKWARD))
        assert bears((await customer.listed(made))[made.id], AWKWARD)
        reversed_ = {key: value[::-1] for key, value in AWKWARD.items()}
        await customer.driver.set_tags(made.id, reversed_)
        await customer.looked_up(made, lambda found: bears(found, reversed_))

    async def test_no_call_waits_on_the_event_loop(self, customer, monkeypatch):
        """It watches for the calls that block, since a clock would blame a busy machine."""
        waits, sleep = [], time.sleep

        def noted_sleep(seconds):
            if asyncio._get_running_loop():
                waits.append("time.sleep")
            sleep(seconds)

        async def fresh():
            # A new driver has no connection to reuse, so a blocking call must open one.
            await customer.restart()
            return customer.driver

        monkeypatch.setattr(time, "sleep", noted_sleep)
        monkeypatch.setattr(watcher, "seen", waits)
        await fresh()
        made = await customer.create()
        await fresh()
        await customer.listed(made)
        await (await fresh()).lookup(made.id)
        await (await fresh()).set_tags(made.id, {INTENT: "hold"})
        await (await fresh()).destroy(made.id)
        assert waits == []
