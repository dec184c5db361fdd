"""The Job controller, the scheduler, the garbage collector and two kubelets.

A pod's command may use `echo TEXT`, `sleep SECONDS`, `exit CODE` and `trap 'COMMANDS' TERM`, joined by `; `.
"""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime

from tao_airflow.state import labels
from tao_airflow.state.record import timestamp
from tests.support import builders
from tests.support.fake.api_server import Reply, clone, failure

_GPUS_PER_NODE = 8
# A pod's phase follows its container's end, and a Job's status its pods', by about this much.
_LAG_SECONDS = 0.7


class Controllers:
    def __init__(self, api):
        self._api, api.controllers = api, self
        self._output = {}
        self._tasks = []
        self.command_of = lambda pod: pod["spec"]["containers"][0]["args"][0]  # A test may vary it by pod or node.
        self.digest_of = lambda pod: "sha256:" + "a" * 64
        self.report_of = lambda pod: ""  # Further lines of the wrapper's report.
        for name in ("gpu-1", "gpu-2"):
            api.add("nodes", builders.node(name, _GPUS_PER_NODE))
        api.add("namespaces", {"metadata": {"name": "tao"}})

    async def close(self):
        for task in self._tasks:
            task.cancel()
        for error in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(error, Exception):
                raise error

    def on_create(self, plural, item):
        if plural == "jobs":
            self._start(self._run_job(item))

    def evict(self, pod):
        pod["status"]["conditions"].append(
            {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        )
        self.delete("pods", pod, {})

    def delete(self, plural, item, options):
        if plural not in ("jobs", "pods") or options.get("gracePeriodSeconds") == 0:
            self._api.remove(plural, item)
        elif "deletionTimestamp" not in item["metadata"]:
            grace = item["spec"].get("terminationGracePeriodSeconds", 0)
            item["metadata"] |= {"deletionTimestamp": self._time(grace), "deletionGracePeriodSeconds": grace}
            self._api.publish(plural, item)
            if plural == "jobs":
                self._start(self._collect(item))

    def log(self, pod, query):
        if (lines := self._output.get(pod["metadata"]["uid"])) is None:
            return failure(400, "container is waiting to start")

        async def stream():
            sent = sum(line[:19] < query.get("sinceTime", "")[:19] for line in lines)
            while True:
                while sent < len(lines):
                    sent += 1
                    yield lines[sent - 1].encode()
                if query["follow"] != "true" or _end_of(pod):
                    return
                await self._api.until(lambda sent=sent: sent < len(lines) or _end_of(pod))

        return Reply(200, stream())

    def _start(self, work):
        self._tasks.append(asyncio.create_task(work))

    def _time(self, later=0):
        return timestamp(self._api.now() + later)

    def _owned(self, plural, job):
        owner = job["metadata"]["uid"]
        items = self._api.objects[plural].values()
        return [item for item in items if owner in [ref["uid"] for ref in item["metadata"].get("ownerReferences", ())]]

    async def _collect(self, job):
        for plural in ("pods", "secrets", "configmaps", "services"):
            for item in self._owned(plural, job):
                self.delete(plural, item, {})
        await self._api.until(lambda: not self._owned("pods", job))
        self._api.remove("jobs", job)

    async def _run_job(self, job):
        api = self._api
        while True:
            await api.until(lambda: not job["spec"].get("suspend"))
            await asyncio.sleep(0.1)
            if _is_deleted(job):
                return
            pods = [self._create_pod(job, rank) for rank in range(job["spec"].get("completions", 1))]
            await api.until(
                lambda pods=pods: job["spec"].get("suspend") or _is_deleted(job) or _job_condition(job, pods)
            )
            if not job["spec"].get("suspend"):
                break
            for pod in pods:
                self.delete("pods", pod, {})
        await asyncio.sleep(_LAG_SECONDS)
        if _is_deleted(job):
            return
        phases = [pod["status"]["phase"] for pod in pods]
        counts = {"succeeded": phases.count("Succeeded"), "failed": len(pods) - phases.count("Succeeded")}
        job["status"] = {
            "conditions": [_job_condition(job, pods) | {"status": "True", "lastTransitionTime": self._time()}],
            **counts,
        }
        api.publish("jobs", job)
        for pod in pods:
            if not _is_finished(pod):
                self.delete("pods", pod, {})
        await api.until(lambda: "ttlSecondsAfterFinished" in job["spec"])
        await asyncio.sleep(job["spec"]["ttlSecondsAfterFinished"])
        self.delete("jobs", job, {})

    def _create_pod(self, job, rank):
        name, pod = job["metadata"]["name"], clone(job["spec"]["template"])
        pod["metadata"] |= {
            "name": f"{name}-{rank}-{len(self._api.created):05}",
            "namespace": job["metadata"]["namespace"],
            "ownerReferences": [{"kind": "Job", "uid": job["metadata"]["uid"]}],
        }
        pod["metadata"]["labels"]["job-name"] = name
        pod["metadata"]["annotations"][labels.RANK] = str(rank)
        resources = pod["spec"]["containers"][0].setdefault("resources", {})
        resources["requests"] = resources.get("limits", {})
        pod["status"] = {"phase": "Pending", "conditions": []}
        self._start(self._run_pod(self._api.add("pods", pod)))
        return pod

    def _node_for(self, pod):
        running = [each for each in self._api.objects["pods"].values() if not _is_finished(each)]
        affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
        terms = affinity.get(builders.REQUIRED, {}).get("nodeSelectorTerms", ())
        barred = {
            each["values"][0] for term in terms for each in term.get("matchFields", ()) if each["operator"] == "NotIn"
        }
        for node in sorted(self._api.objects["nodes"].keys() - barred):
            if (
                _gpus(pod) + sum(_gpus(each) for each in running if each["spec"].get("nodeName") == node)
                <= _GPUS_PER_NODE
            ):
                return node
        return None

    async def _run_pod(self, pod):
        api, status = self._api, pod["status"]
        if not self._node_for(pod):
            message = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."
            status["conditions"] = [{"type": "PodScheduled", "status": "False", "message": message}]
            api.publish("pods", pod)
        await api.until(lambda: self._node_for(pod) or _is_deleted(pod))
        if not _is_deleted(pod):
            pod["spec"]["nodeName"] = self._node_for(pod)
            status |= {"startTime": self._time(), "conditions": []}
            api.publish("pods", pod)
            await asyncio.sleep(1)
        if not _is_deleted(pod):
            await self._run_container(pod)
        await api.until(lambda: _is_deleted(pod))
        await asyncio.sleep(_LAG_SECONDS)
        api.remove("pods", pod)

    async def _run_container(self, pod):
        lines, started = self._output.setdefault(pod["metadata"]["uid"], []), self._time()
        self._set_state(pod, "Running", {"running": {"startedAt": started}})
        command = self.command_of(pod)
        trap = re.match(r"trap '(.*?)' TERM; ", command)
        code = await self._execute(command[trap.end() :] if trap else command, lines, lambda: _is_deleted(pod))
        if stopped := code is None:
            code = await self._execute(trap[1] if trap else "", lines, lambda: False) or 143
        own = sum("@gpus " not in line for line in lines)
        report = f"lines={own}\nstopped={'1' * stopped}\nnote=\n{self.report_of(pod)}"
        end = {"exitCode": code, "message": report, "startedAt": started, "finishedAt": self._time()}
        self._set_state(pod, "Running", {"terminated": end | {"reason": "Error" if code else "Completed"}})
        await asyncio.sleep(_LAG_SECONDS)
        self._set_state(pod, "Failed" if code else "Succeeded", pod["status"]["containerStatuses"][0]["state"])

    def _set_state(self, pod, phase, state):
        container = {"name": "tao", "state": state, "imageID": f"example.com/trainer@{self.digest_of(pod)}"}
        pod["status"] |= {"phase": phase, "containerStatuses": [container]}
        self._api.publish("pods", pod)

    async def _execute(self, script, lines, is_stopped):
        """The exit code, or None if it was stopped."""
        for statement in filter(None, script.split("; ")):
            program, _, argument = statement.partition(" ")
            if program == "exit":
                return int(argument)
            if program == "echo":
                lines.append(f"{datetime.fromtimestamp(self._api.now(), UTC):%Y-%m-%dT%H:%M:%S.%f}000Z {argument}\n")
                self._api.notify()
                continue
            assert program == "sleep", statement
            with suppress(TimeoutError):
                await asyncio.wait_for(self._api.until(is_stopped), float(argument))
                return None
        return 0


def _job_condition(job, pods):
    if job["spec"].get("activeDeadlineSeconds") == 1:
        return {"type": "Failed", "reason": "DeadlineExceeded", "message": "Job was active longer than its deadline"}
    for pod in pods:
        name, code = "{namespace}/{name}".format(**pod["metadata"]), (_end_of(pod) or {}).get("exitCode")
        phase = pod["status"]["phase"]
        if phase != "Failed" and not (phase == "Pending" and _is_deleted(pod)):
            continue
        if any(each["type"] == "DisruptionTarget" for each in pod["status"]["conditions"]):
            message = f"Pod {name} has condition DisruptionTarget matching FailJob rule at index 0"
        elif code not in (None, 137, 143):
            message = f"Container tao for pod {name} failed with exit code {code} matching FailJob rule at index 1"
        else:
            return {"type": "Failed", "reason": "BackoffLimitExceeded", "message": "Job has reached the backoff limit"}
        return {"type": "Failed", "reason": "PodFailurePolicy", "message": message}
    return {"type": "Complete"} if all(pod["status"]["phase"] == "Succeeded" for pod in pods) else None


def _end_of(pod):
    return next((each["state"].get("terminated") for each in pod["status"].get("containerStatuses", ())), None)


def _gpus(pod):
    return int(pod["spec"]["containers"][0]["resources"]["requests"].get(builders.GPU, 0))


def _is_deleted(item):
    return "deletionTimestamp" in item["metadata"]


def _is_finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")
