"""Seeded random clusters whose GPUs come from Dynamic Resource Allocation. The real scheduler allocates their load.

Each has a driver, classes and an extended resource of its own, since all three reach across the cluster.
"""

import asyncio
from contextlib import closing

from tao_airflow.kube.api import Api
from tao_airflow.kube.client import Client
from tao_airflow.scheduling.capacity.demand import demand_of
from tao_airflow.scheduling.capacity.feed import CapacityFeed
from tao_airflow.scheduling.capacity.fit import check_fit
from tao_airflow.state.sites import ClusterRef
from tests.support import builders as build
from tests.support import devices
from tests.support.devices import A100, H100
from tests.support.oracle import Trial, is_unschedulable, until
from tests.support.random_clusters import CASE_LABEL, Case, Dice

_GROUP = f"/apis/{devices.API_VERSION}"


class DeviceTrial(Trial):
    def __init__(self, api, seed):
        self.dice = dice = Dice(seed)
        name = f"{api.run}-{seed}"
        self.driver, self.resource = f"{name}.test", f"{name}.test/gpu"
        self.objects = [
            devices.device_class(name, self.resource, driver=self.driver),
            devices.device_class(f"{name}-large", None, self._selectors()[0], driver=self.driver),
            devices.device_class(f"{name}-mig", driver=self.driver, kind="mig"),
        ]
        nodes = [self._node(name, f"{name}-n{number}") for number in range(dice.randint(2, 3))]
        if not self._lacks_plugins(nodes):  # Beside device plugins that could serve, only a label makes the gate look.
            for node in nodes:
                node["metadata"]["labels"]["nvidia.com/gpu.present"] = "true"
        self.load = [
            build.job(1, name=f"load-{at}-{number}", **self._spec(name, f"load-{at}-{number}", node))
            for at, node in enumerate(nodes)
            for number in range(dice.pick(1, 1, 2))
        ]
        urgent = {"priorityClassName": f"{api.run}-high"} if dice.chance(0.2) and self._lacks_plugins(nodes) else {}
        job = build.job(dice.pick(1, 2, 2, 3), namespace=name, **self._spec(name, "job"), **urgent)
        super().__init__(api, Case(name, self.resource, job, nodes, [], [], None, None))
        self.claims = f"{_GROUP}/namespaces/{name}/resourceclaims"

    def _selectors(self):
        attributes = f"device.attributes['{self.driver}']"
        return (
            f"device.capacity['{self.driver}'].memory.isGreaterThan(quantity('40Gi'))",
            f"{attributes}.productName.lowerAscii().matches('^.*a100.*$')",
            f"{attributes}.cudaComputeCapability.compareTo(semver('9.0.0')) >= 0",
            f"{attributes}.index in [0, 1, 2] || !has({attributes}.index)",
        )

    def _lacks_plugins(self, nodes):
        return not any(self.resource in node["status"]["allocatable"] for node in nodes)

    def _node(self, case, name):
        dice, offers = self.dice, {}
        if dice.chance(0.15):
            offers = {self.resource: 4}
        else:
            models = dice.pick([H100], [H100], [A100], [H100, A100])
            found = [devices.device(index, dice.choice(models)) for index in range(dice.pick(4, 4, 8))]
            found += [devices.device(index, A100, "mig") for index in range(dice.pick(0, 0, 4))]
            self.objects.append(devices.resource_slice(name, found, driver=self.driver, generation=2))
            if dice.chance(0.2):  # Left over from before a GPU was lost.
                self.objects.append(devices.resource_slice(name, [devices.device(9)], driver=self.driver))
        taints = [build.taint(CASE_LABEL, case)]
        node = build.node(name, 0, offers=offers, labels={CASE_LABEL: case}, taints=taints, cordoned=dice.chance(0.1))
        node["status"]["conditions"].append({"type": "DiskPressure", "status": "False"})
        return node

    def _spec(self, case, name, node=None):
        dice, count = self.dice, self.dice.pick(1, 2, 2, 3, 4, 4)
        selector = {build.HOSTNAME: node["metadata"]["name"]} if node else {CASE_LABEL: case}
        tolerations = [{"key": CASE_LABEL, "value": case}]
        spec = {"gpus": 0, "nodeSelector": selector, "tolerations": tolerations, "terminationGracePeriodSeconds": 0}
        if dice.chance(0.4):
            return spec | {"limits": {self.resource: count}}
        expressions = [dice.choice(self._selectors())] if dice.chance(0.4) else []
        requests = [devices.request(count, *expressions, of=dice.pick(case, case, case, f"{case}-large"))]
        if dice.chance(0.2):
            requests.append(devices.request(1, of=dice.pick(case, f"{case}-mig"), name="more"))
        self.objects.append(devices.template(name, *requests))
        return spec | {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": name}]}

    def build_cluster(self):
        super().build_cluster()
        paths = {
            "DeviceClass": "deviceclasses",
            "ResourceSlice": "resourceslices",
            "ResourceClaimTemplate": f"namespaces/{self.case.name}/resourceclaimtemplates",
        }
        for each in self.objects:
            self.create(f"{_GROUP}/{paths[each['kind']]}", each)
        self.settle()
        pods = f"{self.home}/pods"
        for job in self.load:  # One by one, so that the seed decides which fit.
            path = f"{pods}/{job['metadata']['name']}"
            self.create(pods, {"metadata": {"name": job["metadata"]["name"]}, "spec": job["spec"]["template"]["spec"]})
            if "nodeName" not in until(lambda path=path: self._decided(path), "the load to be placed")["spec"]:
                self.api.call("DELETE", path)

    def _decided(self, path):
        pod = self.api.call("GET", path)
        return pod if "nodeName" in pod["spec"] or is_unschedulable(pod) else None

    def ask_gate(self):
        """Through the gate's own lists and watches."""

        async def ask():
            client = Client(ClusterRef(), "test", 60)
            demand = demand_of(self.case.job, self.resource)
            try:
                with closing(CapacityFeed(Api(client))) as feed:
                    return check_fit(demand, await feed.view(demand))
            finally:
                await client.close()

        return asyncio.run(ask())

    def remove_what_passes(self):
        super().remove_what_passes()
        until(lambda: not self.api.items(self.claims), "the claims to go")
        self.settle()

    def remove(self):
        super().remove()
        for plural in "resourceslices", "deviceclasses":
            self.api.call("DELETE", f"{_GROUP}/{plural}?labelSelector={self.own}")
