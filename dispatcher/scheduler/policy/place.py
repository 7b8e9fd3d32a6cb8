"""Puts waiting containers on workers that have room."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.model.cores import Cores
from dispatcher.scheduler.policy.backlog import Backlog, Lane
from dispatcher.scheduler.policy.fairness import Turns
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.protocol import Policy
from dispatcher.scheduler.policy.room import Room


class Placement(NamedTuple):
    uuid: str
    lane: Lane
    room: Room
    reason: str
    cores: Cores = ()


@dataclass(slots=True)
class PassedOver:
    """The lanes that may want a room later, though that room does not change."""

    declined: bool = False
    """The policy would rather buy for some lane, or have it wait."""
    limited: set[Lane] = field(default_factory=set)
    """These were at a limit."""


def place(
    backlog: Backlog,
    rooms: Iterable[Room],
    policy: Policy,
    market: Market,
    passed: PassedOver | None = None,
) -> Iterator[Placement]:
    """Take from the backlog, by turns, each container that the policy has a room for.

    A lane that gets no room is passed over, and holds up no other.
    """
    passed = passed or PassedOver()
    rooms, allowance = list(rooms), market.allowance
    # Otherwise a small container could take the room of a large one, which is then bought again.
    for room in rooms:
        for lane in room.booked:
            while lane.entries and room.fits(lane) and allowance.left(lane):
                allowance.take(lane, 1)
                yield _take(backlog, lane, room, "it had waited for this instance to boot")
    open_rooms = sum(not room.full for room in rooms)
    # Rooms only shrink during a pass, so no lane need try the same one twice.
    untried: dict[Lane, list[Room]] = {}
    turns = Turns(backlog.first_lanes(), market.standing)
    next_lane = dict.fromkeys(backlog.owners, 0)
    roomless: list[Lane] = []
    while open_rooms and (user := turns.user) is not None:
        if not (head := backlog.lane_at(user, next_lane[user])):
            turns.has_no_more()
            continue
        if not allowance.left(head):
            allowance.hold_back(head)
            passed.limited.add(head)
            next_lane[user] += 1
            continue
        if head not in untried:
            fitting = [room for room in rooms if room.fits(head)]
            untried[head] = fitting and policy.order_rooms(head, fitting, market)[::-1]
        choices = untried[head]
        while choices and not choices[-1].fits(head):
            choices.pop()
        if choices and (reason := policy.accept(head, choices[-1], market)):
            allowance.take(head, 1)
            turns.took(head, 1)
            while roomless:
                roomless.pop().overtaken = True
            yield _take(backlog, head, choices[-1], reason)
            open_rooms -= choices[-1].full
        else:
            if choices:
                passed.declined = True
            else:
                roomless.append(head)
            next_lane[user] += 1


def _take(backlog: Backlog, lane: Lane, room: Room, reason: str) -> Placement:
    _, uuid = lane.entries[0]
    backlog.discard(uuid)
    others = len(room.bound)
    room.take(lane, 1)
    return Placement(uuid, lane, room, reason, room.bound[others:])
