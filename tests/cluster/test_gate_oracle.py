"""The gate against the real scheduler, on seeded random clusters."""

import os
import uuid

import pytest

from tao_airflow_sandbox.binaries import KUBERNETES_MINOR
from tests.support.oracle import PRIORITIES, RUN_LABEL, Api, Trial, assert_gate_agrees
from tests.support.random_clusters import priority_classes, random_case
from tests.support.random_devices import DeviceTrial
from tests.support.tiers import extended

CASES = int(os.environ.get("TAO_ORACLE_CASES", "48"))


@pytest.fixture
def api(sandbox):
    api = Api(sandbox, f"oracle-{uuid.uuid4().hex[:6]}")
    try:
        api.create_namespace(api.run)
        for each in priority_classes(api.run):
            api.create(PRIORITIES, each)
        yield api
    finally:
        api.remove(f"{RUN_LABEL}={api.run}")


@pytest.mark.timeout(300 + 5 * CASES)
@pytest.mark.parametrize("count", [16, extended(CASES)])
def test_the_gate_agrees_with_the_scheduler(api, count):
    assert_gate_agrees([Trial(api, random_case(seed, api.run)) for seed in range(count)])


@pytest.mark.skipif(KUBERNETES_MINOR < 34, reason="resource.k8s.io/v1 came with Kubernetes 1.34")
@pytest.mark.timeout(300 + 5 * CASES)
@pytest.mark.parametrize("seeds", [range(13, 19), extended(range(CASES))], ids=["few", "many"])
def test_the_gate_agrees_with_the_scheduler_on_dynamic_resource_allocation(api, sandbox, monkeypatch, seeds):
    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    assert_gate_agrees([DeviceTrial(api, seed) for seed in seeds])
