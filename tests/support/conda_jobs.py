"""Jobs that run a set of conda-forge's packages, which is mounted from the host."""

from tao_airflow_sandbox import binaries, images


def on_two_nodes_with(packages):
    prefix = str(binaries.prefix(packages))
    own = {"labelSelector": {"matchLabels": {"tao-airflow/role": "job"}}, "topologyKey": "kubernetes.io/hostname"}
    # Writable, so that Python keeps its bytecode: the package's own is stale, and compiling takes seconds.
    overlay = {
        "containers": [{"name": "tao", "volumeMounts": [{"name": "packages", "mountPath": prefix}]}],
        "volumes": [{"name": "packages", "hostPath": {"path": prefix}}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [own]}},
    }
    env = {"PATH": f"/data/bin:{prefix}/bin:/usr/local/bin:/bin", "OMP_NUM_THREADS": "1"}
    return {"image": images.TRAINER, "num_nodes": 2, "env_vars": env, "pod_overlay": {"spec": overlay}}
