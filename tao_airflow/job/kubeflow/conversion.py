"""From a Kubeflow manifest to a job's fields. Each of its keys is honoured, noted as working otherwise, or refused."""

import re
from collections.abc import Mapping
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.documents.nested import Json, deep_merge, pointer_of, walk
from tao_airflow.job.documents.validation import nearest_key, raise_if_errors, validated
from tao_airflow.job.fields import JobFields
from tao_airflow.job.kubeflow import FindRuntime, replica_jobs, schema, without_cluster
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.policies import add_metadata
from tao_airflow.job.kubeflow.train_job import add_train_job, assumed_runtime
from tao_airflow.job.model import parse_draft
from tao_airflow.job.overlay_merge import merge_overlay

_KINDS: dict[str, tuple[Any, Any, tuple[str, ...]]] = {
    "PyTorchJob": (schema.PyTorchSpec, replica_jobs.add_pytorch_job, ("kubeflow.org/v1",)),
    "TFJob": (schema.TensorFlowSpec, replica_jobs.add_tf_job, ("kubeflow.org/v1",)),
    "JAXJob": (schema.JaxSpec, replica_jobs.add_jax_job, ("kubeflow.org/v1",)),
    "MPIJob": (schema.MpiSpec, replica_jobs.add_mpi_job, ("kubeflow.org/v2beta1", "kubeflow.org/v1")),
    "TrainJob": (schema.TrainSpec, add_train_job, ("trainer.kubeflow.org/v1alpha1",)),
}
_RUNTIMES = ("ClusterTrainingRuntime", "TrainingRuntime")


def convert(given: Json, defaults: Mapping[str, Any], find_runtime: FindRuntime | None, overrides: Json) -> Draft:
    """`given` is a manifest, or a List of one and its runtimes. Job keys may stand beside its `kind`.

    Without `find_runtime`, a runtime may yet be found. `overrides` are the keys that will be laid over the result.
    """
    document, runtimes = _documents(given)
    own = {key: value for key, value in document.items() if key in JobFields.model_fields and key != "spec"}
    document = _without_nulls({key: value for key, value in document.items() if key not in own})
    spec_model, add, versions = _KINDS[document["kind"]]
    subject = f"The {document['kind']}"
    manifest: Any = validated(schema.Manifest[spec_model], document, subject)  # type: ignore[valid-type]
    metadata, draft = manifest.metadata or schema.Metadata(), Draft(may_lack_command="command" in own | overrides)
    if manifest.apiVersion not in versions:
        draft.faults.append(f"apiVersion must be {' or '.join(versions)}.")
    draft.set(name=metadata.name or (metadata.generateName or "").rstrip("-"), namespace=metadata.namespace)
    add_metadata(draft, schema.plain(metadata))
    if spec_model is schema.TrainSpec:
        keys = {**defaults, **draft.fields, **own, **overrides}
        add(draft, manifest.spec, _runtime(draft, manifest.spec, keys, runtimes, find_runtime))
    else:
        draft.faults += [f"A {each['kind']} serves only a TrainJob. Remove it." for each in runtimes]
        add(draft, manifest.spec)
    _refuse_pod_names(draft, metadata.name)
    raise_if_errors(subject, map(scrub, draft.faults))
    draft.notes = [scrub(" ".join(note.split())) for note in dict.fromkeys(draft.notes)]
    fields = _added_to(defaults, deep_merge(draft.fields, _added_to(draft.fields, own)))
    draft.fields = {key: fields[key] for key in ("name", *JobFields.model_fields) if key in fields}
    return draft


def _without_nulls(value: Any) -> Any:
    """To Kubernetes, null is as good as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _documents(given: Json) -> tuple[Json, list[Json]]:
    items = given.get("items") if given.get("kind") == "List" else [given]
    if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
        raise InvalidInput("The List's items must be a list of manifests.")
    known = ", ".join(_KINDS)
    if given.get("kind") == "List":
        fix = "Apply it with kubectl, and remove it from this file."
    else:
        fix = f"Of manifests, these are taken: {known}."
    for kind in [str(each.get("kind", "manifest without a kind")) for each in items]:
        if kind not in (*_KINDS, *_RUNTIMES):
            if meant := nearest_key(kind, [*_KINDS, *_RUNTIMES], cutoff=0.85):
                fix = f"Did you mean {meant}?"
            raise InvalidInput(f"A {scrub(pointer_of([kind]))} cannot be run as a job. {fix}")
    jobs = [each for each in items if each["kind"] in _KINDS]
    if len(jobs) != 1:
        raise InvalidInput(f"The file holds {len(jobs)} manifests of a job ({known}). Give exactly one.")
    beside = {key: value for key, value in given.items() if key not in ("apiVersion", "kind", "metadata", "items")}
    return jobs[0] | beside, [each for each in items if each["kind"] in _RUNTIMES]


def _runtime(
    draft: Draft, spec: schema.TrainSpec, keys: Json, given: list[Json], find: FindRuntime | None
) -> schema.RuntimeSpec:
    kind, name = spec.runtimeRef.kind, spec.runtimeRef.name
    place = parse_draft({key: keys[key] for key in ("namespace", "clusters") if find and key in keys})
    found = given or (find or without_cluster)(kind, place.namespace, name, place.clusters)
    if isinstance(found, str):
        framework, runtime = assumed_runtime(spec)
        missing = f"{kind} {name} is not in the file, and {found}"
        draft.notes.append(f"{missing}. It is taken for a plain {framework} runtime.")
        draft.without_image = (
            f"The TrainJob names no image. Its {missing}. Add the runtime to the file after `---`, or set "
            "spec.trainer.image, or the image in [tao] job_defaults."
        )
        draft.may_lack_command |= find is None
        return runtime
    for document in found if isinstance(found, list) else [found]:
        read = validated(schema.Manifest[schema.RuntimeSpec], _without_nulls(document), "The runtime")
        if read.kind == kind and read.metadata and read.metadata.name == name:
            return read.spec
    raise InvalidInput(
        f"The TrainJob refers to the {kind} {name}, but the file holds another. "
        "Make runtimeRef's kind and name those of the runtime."
    )


def _refuse_pod_names(draft: Draft, name: str | None) -> None:
    pattern = re.compile(rf"(?<![\w/-]){re.escape(name or '')}-(?:master|chief|worker|launcher|node-0)-\d+(?![\w-])")
    for _, value in walk([draft.fields.get(key) for key in ("command", "env_vars", "pod_overlay")]) if name else ():
        if isinstance(value, str) and (found := pattern.search(value)):
            draft.faults.append(
                f"The manifest names the host {found[0]}, but pods have other names here. Use $MASTER_ADDR in a "
                "shell for the first pod. The command starts only when all pods can be reached."
            )


def _added_to(below: Mapping[str, Any], above: Json) -> Json:
    """A job's lists replace those below it. A manifest knows nothing of those, such as the volume for results."""
    added = dict(above)
    for key, identity in (("volumes", "mount_path"), ("tolerations", "key")):
        lower, upper = below.get(key), above.get(key)
        if isinstance(lower, list) and isinstance(upper, list) and all(isinstance(e, dict) for e in lower + upper):
            taken = [each.get(identity) for each in upper]
            added[key] = [each for each in lower if each.get(identity) not in taken] + upper
    lower, upper = below.get("pre_commands"), above.get("pre_commands")
    if isinstance(lower, list) and isinstance(upper, list):
        added["pre_commands"] = lower + upper
    lower, upper = below.get("pod_overlay"), above.get("pod_overlay")
    if isinstance(lower, dict) and isinstance(upper, dict):
        added["pod_overlay"] = merge_overlay(lower, upper, keep_nulls=True)
    return added
