"""Trains on two nodes of eight GPUs. The NCCL probe, the Service and each rank's variables follow from `num_nodes`."""

from airflow.sdk import DAG

from tao_airflow import TaoJobTaskGroup

with DAG("tao_multi_node", tags=["tao"], doc_md=__doc__):
    TaoJobTaskGroup(group_id="train", job="jobs/dino.yaml", overrides={"num_nodes": 2, "gpu_count": 8})
