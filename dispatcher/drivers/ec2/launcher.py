"""Launches an instance in the first subnet that has room."""

from collections import Counter
from itertools import product
from typing import TYPE_CHECKING

import structlog

from dispatcher.drivers.ec2.aws import Aws, Clients
from dispatcher.drivers.ec2.errors import Answer, Rejected
from dispatcher.drivers.ec2.images import Image
from dispatcher.drivers.ec2.parameters import Parameters
from dispatcher.drivers.ec2.request import run_request
from dispatcher.drivers.places import Places
from dispatcher.drivers.protocol import Order

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import InstanceTypeDef

log = structlog.get_logger()


class Launcher:
    def __init__(self, aws: Aws, parameters: Parameters) -> None:
        self._aws = aws
        self._parameters = parameters
        self._subnets = Places()
        self.starts: Counter[tuple[str, ...]] = Counter(
            dict.fromkeys(product(parameters.subnets or [""], "01"), 0)
        )
        """By subnet, and 1 for a success."""

    async def launch(self, order: Order, image: Image) -> "InstanceTypeDef":
        kind, group_of = order.instance_type, self._parameters.quota_group
        answers: list[Answer] = []
        wanted = kind.provider_type, kind.preemptible
        for subnet in self._subnets.in_order(self._parameters.subnets, wanted):
            try:
                return await self._run(order, image, subnet)
            except Rejected as rejected:
                answer = rejected.answer
            if not answer.another_subnet_may_do:
                raise answer.error(lambda other: group_of(other) == group_of(kind))
            log.info("subnet refused", subnet=subnet, type=kind.name, code=answer.code)
            self._subnets.failed(subnet, wanted)
            answers.append(answer)
        # A shortage passes, so it tells the pool more than one subnet's wrong id does.
        raise max(answers, key=lambda answer: (answer.sold_out, answer.subnet_full)).error()

    async def _run(self, order: Order, image: Image, subnet: str) -> "InstanceTypeDef":
        def run(clients: Clients) -> "InstanceTypeDef":
            request = run_request(order, self._parameters, image, subnet)
            return clients.ec2.run_instances(**request)["Instances"][0]

        try:
            described = await self._aws.attempt(run)
        except Exception:
            self.starts[subnet, "0"] += 1
            raise
        self.starts[subnet, "1"] += 1
        return described
