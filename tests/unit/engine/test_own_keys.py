"""Whose AWS keys and hub tokens reach a pod."""

import pytest

from tao_airflow.engine.job_secret import create_secret, look_up_values
from tao_airflow.engine.secret_values import withheld_key, withheld_tokens
from tao_airflow.state.lease import Host
from tests.support.fake.world import simulate
from tests.support.snapshots import tao_job

KEYS = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
NAMED = {name: f"env:{name}" for name in KEYS}
S3 = {"results_root": "s3://bucket/runs"}


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    monkeypatch.delenv("AIRFLOW_CTX_DAG_ID", raising=False)
    for name in KEYS:
        monkeypatch.setenv(name, "own")


@pytest.mark.parametrize(
    ("host", "is_in_task", "secrets", "expected"),
    [
        (Host.WORKER, False, {}, []),
        (Host.WORKER, True, NAMED, KEYS),
        (Host.CLIENT, True, {}, []),
        (Host.COMMAND, True, {}, []),
        (Host.CLIENT, False, {}, KEYS),
        (Host.COMMAND, False, {}, KEYS),
    ],
)
def test_a_workers_keys_must_be_named_and_a_persons_need_not(monkeypatch, host, is_in_task, secrets, expected):
    async def scenario(world):
        attempt = await world.admin.store.attempt(await world.open("train", secrets=secrets, **S3))
        assert (await world.run(lambda ctx: create_secret(ctx, attempt), host)).secret.masked == expected
        await world.cancel(attempt.id)

    if is_in_task:
        monkeypatch.setenv("AIRFLOW_CTX_DAG_ID", "nightly")
    simulate(scenario)
    assert bool(withheld_key(tao_job(secrets=secrets, **S3), host)) != bool(expected)


@pytest.mark.parametrize("fields", [{"service_account": "trainer"}, {"s3_conn_id": "lake"}])
def test_a_job_with_another_way_in_is_not_warned(fields):
    assert withheld_key(tao_job(**S3, **fields), Host.WORKER) == ""


@pytest.mark.parametrize(("token", "address"), [("HF_TOKEN", "hf://org/net"), ("NGC_KEY", "ngc://org/team/net:1")])
@pytest.mark.parametrize(("host", "is_named"), [(Host.WORKER, False), (Host.WORKER, True), (Host.COMMAND, False)])
def test_so_must_a_workers_token_for_a_hub(monkeypatch, token, address, host, is_named):
    async def look_up(ctx):
        return look_up_values(ctx, job)

    async def scenario(world):
        assert await world.run(look_up, host) == ({token: "own"} if is_given else {})

    monkeypatch.setenv(token, "own")
    job = tao_job(inputs={"/in/a": address}, secrets={token: f"env:{token}"} if is_named else {})
    is_given = is_named or host == Host.COMMAND
    simulate(scenario)
    assert withheld_tokens(job, host) == [token] * (not is_given)
