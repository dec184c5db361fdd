"""Stories of a job that hold on any cluster, the fake or the sandbox, and whichever process is killed on the way."""

import asyncio
from contextlib import nullcontext

from tao_airflow.engine import launching
from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.watching import stop_job
from tao_airflow.job.model import parse_job
from tao_airflow.state import labels
from tao_airflow.state.attempt import Phase
from tao_airflow.state.lease import Host
from tao_airflow.state.line import waiting_jobs
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.supervising import supervise
from tests.support.archives import texts_of

SAVES_ON_STOP = "trap 'echo saving; sleep 1; echo saved; exit 1' TERM; "


async def run_to_end(ctx, job_id, log):
    """The job's last attempt."""
    await supervise(ctx, job_id, log, log)
    return await ctx.store.latest_attempt(job_id)


class World:
    """A subclass has `namespace`, `claim`, `image`, an `admin` context, and `context()` for a new process."""

    def __init__(self):
        self.lines, self.kills = [], 0

    def without_faults(self):
        """For steps that another scenario already tries under faults."""
        return nullcontext()

    def log(self, line):
        self.lines.append(str(line))

    @property
    def cluster(self):
        return self.admin.clusters[ClusterRef()]

    def job(self, command, **fields):
        place = {"volumes": [{"claim": self.claim, "mount_path": "/data"}], "results_root": "/data/results"}
        return parse_job({"image": self.image, "command": command, "secrets": {"KEY": "env:PATH"}, **place, **fields})

    async def run(self, step, host=Host.WORKER):
        """In a process of its own, and again in another if that is killed, as Airflow retries a task."""

        async def process():
            async with self.context() as ctx:
                ctx.host = host
                return await step(ctx)

        while True:
            task = asyncio.create_task(process())
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
            if not task.cancelled():
                return task.result()
            self.kills += 1

    async def open(self, command, key="key", **fields):
        async def step(ctx):
            plan = await plan_job(ctx, self.job(command, **fields), ClusterRef().conn_id)
            return (await open_attempt(ctx, plan, key)).id

        return await self.run(step)

    async def submit(self, command, **fields):
        job_id = await self.open(command, **fields)
        await self.launch(job_id)
        return job_id

    def launch(self, job_id):
        return asyncio.ensure_future(self.run(lambda ctx: launching.launch(ctx, job_id, self.log)))

    async def waiting(self):
        return list(waiting_jobs(await self.admin.store.queue(self.admin.now()), self.admin.now()))

    def watch(self, job_id):
        return asyncio.ensure_future(self.run(lambda ctx: run_to_end(ctx, job_id, self.log)))

    async def cancel(self, job_id):
        return await self.run(lambda ctx: stop_job(ctx, job_id, canceled(Reason.CANCELED, "By the test.")))

    async def collect_garbage(self, unsubmitted_after=3600, dry_run=False):
        return await self.run(lambda ctx: Janitor(ctx, GcOptions(dry_run, unsubmitted_after)).collect())

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not (found := await condition()):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        return found

    async def until_logged(self, text):
        async def logged():
            return any(text in line for line in self.lines)

        await self.until(logged)

    async def pods(self, job_id, phase):
        async def found():
            pods = await self.cluster.items("Pod", self.namespace, labelSelector=f"job-name={job_id}")
            return [pod for pod in pods if pod["status"]["phase"] == phase]

        return await self.until(found)

    async def evict(self, pod):
        path = await self.cluster.path("Pod", self.namespace, pod["metadata"]["name"])
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
        await self.cluster.client.call("POST", f"{path}/eviction", eviction)

    async def output(self, job_id):
        """The archived lines of each rank. The shell's own word on a stopped `sleep` is left out."""
        attempt, lines = await self.admin.store.attempt(job_id), []
        for stream in sorted(attempt.archive.streams.values(), key=lambda stream: stream.rank):
            archive = self.admin.store.blocking.archive(job_id, stream)
            lines += b"".join(texts_of(archive)).decode().splitlines()
        return [line for line in lines if line != "Terminated"]

    async def assert_ended(self, job_id, state, reason, output):
        attempt, record = await self.admin.store.attempt(job_id), await self.admin.store.record(job_id)
        assert (attempt.phase, record.state, attempt.outcome.reason) == (Phase.CLEANED_UP, state, reason)
        assert [each.state for each in record.transitions].count(state) == 1
        assert await self.output(job_id) == output
        for stream in attempt.archive.streams.values():
            # The count of its lines goes with a pod that is deleted while no watcher lives.
            assert stream.whole or (self.kills and attempt.pods[stream.pod].lines is None)

    async def assert_clean(self):
        """Nothing holds GPUs or credentials, or would stay for ever."""

        async def items(kind):
            return await self.cluster.items(kind, self.namespace, labelSelector=labels.STORE)

        async def is_clean():
            kept = [job for job in await items("Job") if "ttlSecondsAfterFinished" not in job["spec"]]
            live = [pod for pod in await items("Pod") if pod["status"]["phase"] in ("Pending", "Running")]
            return not (kept or live or await items("Secret") or await items("ConfigMap") or await items("Service"))

        await self.until(is_clean)
        assert [action for action in await self.collect_garbage() if action.action != "settle"] == []
        assert await self.admin.store.active_ids() == []


async def a_job_succeeds(world):
    job_id = await world.submit("echo one; sleep 3; echo two")
    await world.watch(job_id)
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["one", "two"])


async def a_crash_is_not_retried(world):
    with world.without_faults():
        job_id = await world.submit("echo Segmentation fault; exit 3", infra_retries=1)
    last = await world.watch(job_id)
    assert (last.id, last.outcome.exit_code, last.outcome.err_class) == (job_id, 3, "ERR_PROGRAM")
    await world.assert_ended(job_id, "ERROR", "Crash", ["Segmentation fault"])


async def an_evicted_job_is_retried(world):
    with world.without_faults():
        first = await world.submit(f"{SAVES_ON_STOP}echo started; sleep 12; echo done", infra_retries=1)
    watcher = world.watch(first)
    await world.until_logged("started")
    await world.evict(*await world.pods(first, "Running"))
    last = await watcher
    assert (last.number, last.retry_of) == (2, first), (last.outcome, world.lines)
    await world.assert_ended(first, "ERROR", "Evicted", ["started", "saving", "saved"])
    await world.assert_ended(last.id, "COMPLETE", "Completed", ["started", "done"])


async def a_job_is_cancelled(world):
    with world.without_faults():
        job_id = await world.submit(f"{SAVES_ON_STOP}echo started; sleep 600", infra_retries=1)

    async def has_started():
        pod = (await world.pods(job_id, "Running"))[0]["metadata"]["name"]
        return b"".join([chunk async for chunk in world.cluster.log(world.namespace, pod, "tao", follow=False)])

    await world.until(has_started)
    await world.cancel(job_id)
    await world.assert_ended(job_id, "CANCELED", "Canceled", ["started", "saving", "saved"])


async def a_job_waits_at_the_gate(world):
    with world.without_faults():
        holders = [await world.submit("sleep 600", key=key, gpu_count=8) for key in "ab"]
    for holder in holders:
        await world.pods(holder, "Running")
    with world.without_faults():
        job_id = await world.open("echo ran", gpu_count=8)
    launched = world.launch(job_id)
    await world.until_logged("Position 1 in the queue")
    assert await world.waiting() == [job_id]
    assert await world.cluster.get("Job", world.namespace, job_id) is None
    with world.without_faults():
        for holder in holders:
            await world.cancel(holder)
    await launched
    with world.without_faults():
        await world.watch(job_id)
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["ran"])


async def the_janitor_finishes_what_nobody_watched(world):
    with world.without_faults():
        finished, unsubmitted = await world.submit("echo done"), await world.open("sleep 1", key="other")
        await world.run(lambda ctx: launching.ensure_secret(ctx, unsubmitted))
    await world.pods(finished, "Succeeded")
    await world.collect_garbage(unsubmitted_after=0)
    await world.assert_ended(finished, "COMPLETE", "Completed", ["done"])
    await world.assert_ended(unsubmitted, "CANCELED", "Abandoned", [])


# Each with the number of Jobs that it may create.
SCENARIOS = {
    a_job_succeeds: 1,
    a_crash_is_not_retried: 1,
    an_evicted_job_is_retried: 2,
    a_job_is_cancelled: 1,
    a_job_waits_at_the_gate: 3,
    the_janitor_finishes_what_nobody_watched: 1,
}
