"""Our check of a spec against TAO's own merge, for every network. TAO_SPEC_CASES sizes the extended run."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.yaml_format import dump_yaml
from tao_airflow.job.model import parse_job
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.training.pipeline.order import ENGINE_STAGE, stages_of
from tao_airflow.training.tao.in_pod import resuming
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.catalog import find_network, network_names
from tao_airflow.training.tao.networks.versions import Release
from tao_airflow.training.tao.spec.prepare import prepare_spec
from tao_airflow.training.tao.spec.review import review
from tao_airflow_sandbox.real_tao import environment
from tests.real_tao.mutations import mutation
from tests.support.tiers import extended

RELEASE = Release(environment.VERSION, "pyt", certain=True)
CASES = int(os.environ.get("TAO_SPEC_CASES", "40"))
VALUES = {"config_path": "/spec.yaml", "job_id": "id", "results_dir": "/results"}


def first_action(name):
    return "train" if "train" in find_network(name).actions(RELEASE) else "distill"


def fields(name, spec, *arguments):
    command = [name, first_action(name), "-e", "{config_path}", *arguments]
    return {
        "image": f"tao:{RELEASE.version}-{RELEASE.image}",
        "command": command,
        "spec": spec,
        "results_root": "s3://bucket/results",
    }


def refusals(cases):
    oracle = ["python", Path(__file__).with_name("merge_oracle.py")]
    variables = environment.variables()
    return json.loads(subprocess.check_output(oracle, input=json.dumps(cases).encode(), env=variables))


@pytest.mark.parametrize("count", [8, extended(CASES)])
def test_we_accept_exactly_what_tao_accepts(real_tao, count):
    cases, ours = [], []
    for name in network_names():
        seeded, schema = random.Random(name), find_network(name).actions(RELEASE)[first_action(name)].schema
        for number in range(count):
            spec, arguments = mutation(seeded, schema)
            job = parse_job(fields(name, spec, *arguments))
            try:
                in_pod, found = prepare_spec(job, VALUES), review(job, invocation_of(job)).mistakes
            except InvalidInput:
                continue
            # Those on the intervals are of TAO's assertions, which come after its merge.
            ours.append([mistake for mistake in found if "above the" not in mistake])
            cases.append(
                {"network": name, "spec": dump_yaml(in_pod), "arguments": arguments, "whole": number < count / 20}
            )

    theirs = refusals(cases)
    assert [
        (case, our, their) for case, our, their in zip(cases, ours, theirs, strict=True) if bool(our) != bool(their)
    ] == []
    assert 0.2 < sum(map(bool, theirs)) / (len(network_names()) * count) < 0.8


def test_tao_accepts_every_key_that_we_add(real_tao):
    cases, shape = [], {"gpu_count": 4}
    for name in network_names():
        network = find_network(name)
        stages = tuple(stage for stage in stages_of(network, RELEASE) if stage != ENGINE_STAGE)
        nodes = 2 if network.actions(RELEASE)[first_action(name)].multi_node else 1
        job = load_job(fields(name, {}) | shape | {"num_nodes": nodes}, base=Path(), runs=False)
        pipeline = Pipeline(stages, {stage: shape for stage in stages if stage != "train"}, None, None, Path(), None)
        jobs = [job, resuming(parse_job(fields(name, {"train": {"resume_training_checkpoint_path": "/it's.pth"}})))]
        for stage in set(stages) - {"train"}:
            unfilled = pipeline.tao_jobs(job).fields(stage, pipeline.sample_files(stage))
            jobs.append(parse_job(unfilled | shape))
        cases += [{"network": name, "spec": dump_yaml(prepare_spec(each, VALUES)), "arguments": []} for each in jobs]

    assert len(cases) > 4 * len(network_names())
    assert [(case, why) for case, why in zip(cases, refusals(cases), strict=True) if why] == []
