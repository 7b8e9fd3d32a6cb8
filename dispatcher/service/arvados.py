"""A dispatcher for an Arvados cluster: its queue, its runner, its tags and its lock."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, suppress

from dispatcher.api.app import make_management_app
from dispatcher.model.errors import StorageError
from dispatcher.queue.arvados.client import ArvadosClient, HttpTransport
from dispatcher.queue.arvados.poller import PollSettings
from dispatcher.queue.arvados.queue import ArvadosQueue
from dispatcher.queue.sql.database import Database
from dispatcher.scheduler.assembly import SharedQueueScheduling
from dispatcher.service import startup_checks
from dispatcher.service.base import BaseService
from dispatcher.service.leadership import Lead, lead_arvados
from dispatcher.service.retention import SWEEP_GAP_S, delete_instances
from dispatcher.service.stores import open_database, records_in
from dispatcher.worker.arvados.connector import ArvadosConnector
from dispatcher.worker.arvados.runner import load_runner
from dispatcher.worker.tags import ArvadosTags


class ArvadosService(BaseService):
    queue: ArvadosQueue
    scheduling: SharedQueueScheduling

    async def _start(self, stack: AsyncExitStack) -> None:
        config = self.config
        runner = await asyncio.to_thread(load_runner, config)
        lock = await stack.enter_async_context(lead_arvados(config))
        database = await stack.enter_async_context(open_database(config))
        lead = lock or database
        await database.lead()
        self.epoch = database.epoch
        records = await records_in(database, config)
        name = "the Arvados cluster with this SystemRootToken"
        startup_checks.claim_directory(config, name, records.instance_set_id, just_restored=False)
        await startup_checks.claim_key(config, database)
        self.queue = await self._open_queue(stack, lead)
        self._make_pool(
            stack,
            records,
            lambda key: ArvadosConnector(key, lambda: self.config, runner, lead.require_lead),
            lead,
        )
        context = self.pool.context
        context.tag_scheme = ArvadosTags
        self.scheduling = SharedQueueScheduling(
            config, queue=self.queue, pool=self.pool, logs=self._logs
        )
        stack.push_async_callback(self.scheduling.stop)
        self.app = make_management_app(
            config=lambda: self.config,
            queue=self.queue,
            scheduling=self.scheduling,
            pool=self.pool,
            token=lambda: self.token,
        )
        await self.scheduling.start()
        context.tasks.spawn(self.queue.run())
        context.tasks.spawn(self._forget_old_instances(database))

    async def _open_queue(self, stack: AsyncExitStack, lead: Lead) -> ArvadosQueue:
        config = self.config
        transport = HttpTransport(config.controller_url, config.tls.insecure)
        stack.push_async_callback(transport.close)
        most_at_once = math.ceil(config.api.max_concurrent_requests / 4)
        settings = PollSettings(
            poll_interval_s=config.containers.cloud_vms.poll_interval_s,
            keep_buffers_per_vcpu=config.containers.local_keep_blob_buffers_per_vcpu,
        )
        client = ArvadosClient(transport.send, config.system_root_token, most_at_once)
        queue = ArvadosQueue(client, settings, time.time, lead.require_lead)
        await queue.start(self._on_delay)
        return queue

    async def _forget_old_instances(self, database: Database) -> None:
        while True:
            if keep_s := self.config.dispatch.retention_s:
                with suppress(StorageError):
                    await delete_instances(database, time.time() - keep_s)
            await asyncio.sleep(max(SWEEP_GAP_S))
