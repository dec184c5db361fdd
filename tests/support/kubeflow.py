"""Kubeflow's manifests as plain dicts."""

_KEYS = {"PyTorchJob": "pytorch", "TFJob": "tf", "JAXJob": "jax", "MPIJob": "mpi"}


def replica(count=1, *, pod=None, **container):
    main = {"name": "main", "image": "trainer:1", "command": ["python", "train.py"]} | container
    return {"replicas": count, "template": {"spec": {"containers": [main], **(pod or {})}}}


def manifest(kind, replicas, **spec):
    version = "kubeflow.org/v2beta1" if kind == "MPIJob" else "kubeflow.org/v1"
    spec = {f"{_KEYS[kind]}ReplicaSpecs": replicas, **spec}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "bert"}, "spec": spec}


def train_job(runtime="site-torch", *, spec=None, **trainer):
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer, **(spec or {})}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {"name": "bert"},
        "spec": spec,
    }


def runtime(name="site-torch", policy=None, **jobs):
    """Each of `jobs` is the main container of a replicated job."""
    replicated = [
        {"name": job, "template": {"spec": {"template": {"spec": {"containers": [{"name": "node", **main}]}}}}}
        for job, main in (jobs or {"node": {"image": "runtime:1"}}).items()
    ]
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": name},
        "spec": {"mlPolicy": policy or {"torch": {}}, "template": {"spec": {"replicatedJobs": replicated}}},
    }


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]
