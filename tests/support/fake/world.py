"""Runs a scenario on the fake cluster and store."""

import asyncio
import random
from contextlib import contextmanager

import looptime

from tao_airflow.context import Context
from tao_airflow.kube.api import ClusterPool
from tao_airflow.kube.client import Client
from tao_airflow.settings import Settings
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store
from tests.support.fake.api_server import ApiServer, failure
from tests.support.fake.controllers import Controllers
from tests.support.fake.process import Faults, Killed, MemoryBackend, Process, Session, credentials
from tests.support.scenarios import World

_EPOCH = 1_800_000_000
_MAX_VIRTUAL_SECONDS = 4 * 3600


class _Loop(looptime.LoopTimeEventLoop, asyncio.SelectorEventLoop):
    def run_in_executor(self, executor, call, *arguments):
        """Without threads, so that a seed fixes the order of all that happens."""
        done = self.create_future()
        try:
            self.call_soon(_resolve, done, done.set_result, call(*arguments))
        except Killed:
            done.cancel()
        except Exception as error:
            self.call_soon(_resolve, done, done.set_exception, error)
        return done


class _Client(Client):
    async def _in_thread(self, call):
        """The virtual clock would run past every timeout while a real thread waits for the CPU."""
        return call()


def _resolve(future, how, value):
    if not future.done():
        how(value)


class FakeWorld(World):
    """`intercept` may return a Reply to one of the provider's requests, in the API server's place."""

    namespace, claim, image = "tao", "data", "trainer:1"

    def __init__(self, faults):
        super().__init__()
        self.faults, self.files, self.settings = faults, {}, Settings(store="/store", namespace=self.namespace)
        self.api, self.intercept = ApiServer(self.now), lambda method, path: None
        self.dead_clusters = set()
        self.controllers = Controllers(self.api)
        self.admin = self._context(Faults(), self.api.handle)

    def now(self):
        return _EPOCH + asyncio.get_running_loop().time()

    def context(self):
        return self._context(self.faults, self._handle)

    @contextmanager
    def without_faults(self):
        self.faults.is_paused = True
        yield
        self.faults.is_paused = False

    def _handle(self, method, path, *rest):
        return self.intercept(method, path) or self.api.handle(method, path, *rest)

    def _context(self, faults, handle):
        process, timeout = Process(faults), self.settings.outage_timeout
        store = AsyncStore(Store(self.settings.store, MemoryBackend(self.files, process, self.now)), timeout)

        def connect(ref):
            session = Session(lambda *request: failure(503) if ref in self.dead_clusters else handle(*request), process)
            return _Client(ref, "test", timeout, load_credentials=credentials, session=session)

        return Context(self.settings, store, ClusterPool(connect), self.now, timeout)

    async def close(self):
        await self.controllers.close()

    def jobs_created(self):
        return [name for plural, name in self.api.created if plural == "jobs"]


def simulate(scenario, faults=None, kind=FakeWorld):
    """The world as the scenario left it."""

    async def main():
        world = kind(faults or Faults())
        try:
            async with asyncio.timeout(_MAX_VIRTUAL_SECONDS):
                await scenario(world)
                with world.without_faults():
                    await world.assert_clean()
        finally:
            await world.close()
        return world

    random.seed(0)
    with asyncio.Runner(loop_factory=lambda: _Loop(start=1000, noop_cycles=1)) as runner:
        return runner.run(main())


def simulated(scenario):
    """Makes a test of `async def test_...(world)`."""

    def test():
        simulate(scenario)

    return test
