"""What is new in Airflow 3.4: looped task groups, and Asset events that are batched only on request."""

import pytest

from tests.support.airflow_api import HAS_LOOPS, Run, query
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.extended,
    pytest.mark.together,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4."),
]
TRAINER = (
    'echo training began; echo "start $TAO_JOB_ID" >>$CASE/events; until [ -e $CASE/$TAO_JOB_ID ]; do sleep 1; done'
)


def train(case, count):
    job_id = eventually(lambda: case.events()[count - 1 :] or case.state() == "failed", 720, "a job to start")
    assert job_id is not True, case.log()[-3000:]
    (case.folder / (job_id := job_id[0].split()[1])).touch()
    return job_id


def iterations(case, task_id="rounds.train"):
    found = case.client.call("GET", f"{case.path}/taskInstances")["task_instances"]
    return sorted((one for one in found if one["task_id"] == task_id), key=lambda one: one["region_index"])


def place_of(instance):
    return {name: instance[name] for name in ("region_id", "region_index")}


def linked_job(case, instance):
    links = case.client.call("GET", f"{case.path}/taskInstances/rounds.train/links", **place_of(instance))
    return links["extra_links"]["TAO job"].rpartition("/")[2]


def test_each_iteration_has_its_own_job_and_an_earlier_one_can_train_again(dag_cases):
    airflow = dag_cases.airflow
    # A run that is not yet due takes the consumer's only place, so the events pile up.
    not_due = {"dag_run_id": "not-due", "logical_date": None, "run_after": "2999-01-01T00:00:00Z"}
    airflow.client.call("POST", "/dags/batched/dagRuns", not_due)
    case = dag_cases.start("looped", TRAINER)
    jobs = [train(case, 1), train(case, 2)]
    assert case.wait() == "success", case.log()[-3000:]
    assert case.job_ids() == jobs
    assert [dag_cases.store.attempt(job).origin.iteration for job in jobs] == [0, 1]
    assert [linked_job(case, instance) for instance in iterations(case)] == jobs

    airflow.client.call("DELETE", "/dags/batched/dagRuns/not-due")
    [(run_id,)] = eventually(lambda: query(airflow, "select run_id from dag_run where dag_id = 'batched'"), 720)
    consumer = Run(airflow, "batched", run_id)
    assert consumer.wait() == "success"
    assert sorted(consumer.xcom("announce")) == sorted(jobs)

    # Asked for this task's state, Airflow now answers with the success of the second iteration.
    clear = {"dry_run": False, "only_failed": False, "dag_run_id": case.run_id, "include_later_loop_iterations": False}
    case.client.call(
        "POST", "/dags/looped/clearTaskInstances", clear | {"task_instance_ids": [iterations(case)[0]["id"]]}
    )
    again = train(case, 3)
    assert case.wait() == "success", case.log()[-3000:]
    assert case.job_ids() == [*jobs, again]
    assert [dag_cases.store.record(job).state for job in case.job_ids()] == ["COMPLETE"] * 3
    assert [linked_job(case, instance) for instance in iterations(case)] == [again, jobs[1]]


def test_a_groups_steps_hand_on_the_job_of_their_own_iteration(dag_cases):
    case = dag_cases.start("looped_group", TRAINER)
    jobs = [train(case, 1), train(case, 2)]
    assert case.wait() == "success", case.log()[-3000:]
    assert case.job_ids() == jobs
    assert [dag_cases.store.attempt(job).owner.iteration for job in jobs] == [0, 1]
    path = f"{case.path}/taskInstances/steps.receive/xcomEntries/return_value"
    received = [case.client.call("GET", path, **place_of(each))["value"] for each in iterations(case, "steps.receive")]
    assert received == jobs
