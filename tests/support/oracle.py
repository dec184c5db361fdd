"""The real API server, Job controller and scheduler decide whether the gate was right.

Each case has Node objects of its own, without kubelets. Their taint keeps other pods off, and their label keeps the
case's pods on them.
"""

import json
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import urllib3

from tao_airflow.scheduling.capacity.demand import demand_of
from tao_airflow.scheduling.capacity.fit import check_fit
from tao_airflow.scheduling.capacity.view import ClusterView, slim_node, slim_pod
from tests.support import builders as build
from tests.support.random_clusters import CASE_LABEL
from tests.support.waiting import eventually

AT_ONCE = 6
RUN_LABEL = "oracle.test/run"
NODES, NAMESPACES, VOLUMES = "/api/v1/nodes", "/api/v1/namespaces", "/api/v1/persistentvolumes"
RUNTIMES, PRIORITIES = "/apis/node.k8s.io/v1/runtimeclasses", "/apis/scheduling.k8s.io/v1/priorityclasses"


class Forbidden(Exception):
    pass


class Api:
    def __init__(self, sandbox, run):
        self.server, self.run = sandbox.server, run
        self.token = json.loads(sandbox.kubeconfig.read_text())["users"][0]["user"]["token"]
        self.http = urllib3.PoolManager(maxsize=AT_ONCE, ca_certs=str(sandbox.folder.run / "ca.crt"), timeout=60)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        reply = self.http.request(method, self.server + path, body=body and json.dumps(body), headers=headers)
        if reply.status == 403:
            raise Forbidden(reply.data)
        assert reply.status < 300 or (method == "DELETE" and reply.status == 404), f"{method} {path}: {reply.data}"
        return reply.json()

    def items(self, path, selector=""):
        return self.call("GET", path + (selector and f"?labelSelector={selector}"))["items"]

    def create(self, path, item, case=""):
        labels = {RUN_LABEL: self.run, CASE_LABEL: case, **item["metadata"].get("labels", {})}
        return self.call("POST", path, {**item, "metadata": {**item["metadata"], "labels": labels}})

    def create_namespace(self, name, case=""):
        self.create(NAMESPACES, {"metadata": {"name": name}}, case)
        until(lambda: self.items(f"{NAMESPACES}/{name}/serviceaccounts"), "the default service account")

    def remove(self, selector):
        for path in NODES, f"{NAMESPACES}/{self.run}/pods", VOLUMES, RUNTIMES, PRIORITIES:
            self.call("DELETE", f"{path}?labelSelector={selector}")
        for namespace in self.items(NAMESPACES, selector):
            if namespace["status"]["phase"] == "Active":
                self.call("DELETE", f"{NAMESPACES}/{namespace['metadata']['name']}")


def until(predicate, what, timeout=40):
    return eventually(predicate, timeout, what, interval=0.1)


class Trial:
    def __init__(self, api, case):
        self.api, self.case = api, case
        self.home = f"{NAMESPACES}/{case.name}"
        self.jobs = f"/apis/batch/v1/namespaces/{case.name}/jobs"
        self.own = f"{CASE_LABEL}={case.name}"

    def create(self, path, item):
        return self.api.create(path, item, self.case.name)

    def remove(self):
        self.api.remove(self.own)

    def build_cluster(self):
        self.api.create_namespace(self.case.name, self.case.name)
        uids = {node["metadata"]["name"]: self.create(NODES, node)["metadata"]["uid"] for node in self.case.nodes}
        for pod in self.case.load:
            for owner in pod["metadata"].get("ownerReferences", ()):
                owner.update(apiVersion="v1", name=pod["spec"]["nodeName"], uid=uids[pod["spec"]["nodeName"]])
            self.create(f"{NAMESPACES}/{pod['metadata']['namespace']}/pods", pod)
        if self.case.runtime_class:
            self.create(RUNTIMES, self.case.runtime_class)
        if self.case.volume:
            self.bind_claim()
        self.settle()
        for rule in self.case.rules:
            self.create(f"{self.home}/{rule['kind'].lower()}s", rule)
        until(lambda: all(each["status"].get("hard") for each in self.quotas()), "the quotas to be counted")
        self.settle()

    def bind_claim(self):
        self.create(VOLUMES, self.case.volume)
        size = {"requests": {"storage": "1Gi"}}
        spec = {"accessModes": ["ReadWriteMany"], "resources": size, "volumeName": self.case.name}
        claims = f"{self.home}/persistentvolumeclaims"
        self.create(claims, {"metadata": {"name": "data"}, "spec": spec})
        until(lambda: self.api.items(claims)[0]["status"]["phase"] == "Bound", "the claim to be bound")

    def quotas(self):
        return self.api.items(f"{self.home}/resourcequotas")

    def nodes(self):
        return self.api.items(NODES, f"{self.own},!marker")

    def settle(self):
        """Return once the scheduler knows all that was done: it has placed a newer pod on a newer node."""
        until(lambda: all(map(is_tainted_by_its_state, self.nodes())), "the nodes' taints to follow their state")
        name = f"{self.case.name}-{uuid.uuid4().hex[:6]}"
        self.create(NODES, build.node(name, 0, labels={"marker": name}, taints=[build.taint(CASE_LABEL, "marker")]))
        anywhere = {"tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
        pods = f"{NAMESPACES}/{self.api.run}/pods"
        self.create(pods, build.pod(name, "", nodeSelector={"marker": name}, **anywhere))
        until(lambda: self.api.call("GET", f"{pods}/{name}")["spec"].get("nodeName"), "the scheduler to catch up")

    def ask_gate(self):
        view = ClusterView(
            nodes=map(slim_node, self.nodes()),
            pods=map(slim_pod, self.api.items("/api/v1/pods", self.own)),
            quotas=self.quotas(),
            volumes=self.api.items(VOLUMES, self.own),
            runtime_class=next(iter(self.api.items(RUNTIMES, self.own)), None),
            limit_ranges=self.api.items(f"{self.home}/limitranges"),
            priority_classes=self.api.items(PRIORITIES),
        )
        return check_fit(demand_of(self.case.job, self.case.gpu_resource), view)

    def is_placed(self, patient):
        """Submit the Job. `patient` lets the scheduler try again after a refusal, as it must when it preempts."""
        try:
            uid = self.create(self.jobs, self.case.job)["metadata"]["uid"]
        except Forbidden:
            return False
        if patient:
            with suppress(AssertionError):
                until(lambda: self.outcome(uid) == "placed", "the pods to be bound", timeout=25)
        return until(lambda: self.outcome(uid), "the pods to be bound or refused") == "placed"

    def outcome(self, uid):
        pods = self.api.items(f"{self.home}/pods", f"controller-uid={uid}")
        if sum("nodeName" in pod["spec"] for pod in pods) == self.case.job["spec"]["parallelism"]:
            return "placed"
        if any(is_unschedulable(pod) for pod in pods):
            return "refused"
        events = self.api.items(f"{self.home}/events?fieldSelector=reason=FailedCreate,involvedObject.uid={uid}")
        return "refused" if events else None

    def remove_what_passes(self):
        self.api.call("DELETE", f"{self.jobs}?propagationPolicy=Background")
        self.api.call("DELETE", f"{NAMESPACES}/{self.api.run}/pods?labelSelector={self.own},resident=False")

        def is_empty():
            return not self.api.call("DELETE", f"{self.home}/pods")["items"]

        until(is_empty, "the namespace's pods to go")
        beat = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        healthy = [
            {"type": "Ready", "status": "True", "lastHeartbeatTime": beat},
            {"type": "DiskPressure", "status": "False"},
        ]
        for node in self.case.nodes:
            path = f"{NODES}/{node['metadata']['name']}"
            self.api.call("PATCH", f"{path}/status", {"status": {"conditions": healthy}})
            self.api.call("PATCH", path, {"spec": {"unschedulable": False}})
        until(lambda: all(map(is_unused, self.quotas())), "the quotas to be freed")
        self.settle()


def is_unused(quota):
    return set(quota["status"].get("used", {}).values()) <= {"0"}


def is_unschedulable(pod):
    reasons = [each.get("reason") for each in pod["status"].get("conditions", ())]
    return "Unschedulable" in reasons and not pod["status"].get("nominatedNodeName")


def is_tainted_by_its_state(node):
    state = {each["type"]: each["status"] == "True" for each in node["status"]["conditions"]}
    due = {
        "not-ready": not state["Ready"],
        "disk-pressure": state["DiskPressure"],
        "unschedulable": node["spec"].get("unschedulable", False),
    }
    keys = {each["key"] for each in node["spec"]["taints"] if each["effect"] == "NoSchedule"}
    return all((f"node.kubernetes.io/{name}" in keys) == wanted for name, wanted in due.items())


def verdicts_of(trial):
    """The gate's answer, and the verdict that the cluster's behaviour amounts to."""
    try:
        trial.build_cluster()
        answer = trial.ask_gate()
        if trial.is_placed(patient=answer.verdict == "now"):
            return answer, "now"
        trial.remove_what_passes()
        return answer, "later" if trial.is_placed(patient=answer.verdict == "later") else "never"
    except Exception as error:
        error.add_note(f"The case is {trial.case.name}, which ends in its seed.")
        raise
    finally:
        trial.remove()


def assert_gate_agrees(trials):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(verdicts_of, trials))
    truths = Counter(truth for _, truth in results)
    print(f"{len(results)} cases: {dict(truths)}")
    wrong = [
        f"{trial.case.name}: the cluster says {truth}, the gate says {answer}"
        for trial, (answer, truth) in zip(trials, results, strict=True)
        if answer.verdict != truth
    ]
    assert not wrong, "\n".join(wrong)
    assert min(truths[verdict] for verdict in ("now", "later", "never")) >= max(len(results) // 8, 1)
