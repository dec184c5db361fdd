"""Trains a model on demand. Press **Trigger**, pick a job, and change what you need. A dry run submits nothing."""

from airflow.sdk import DAG

from tao_airflow import TaoJobForm, TaoJobTaskGroup

# Runs as it is on the sandbox. On a GPU cluster, list TAO's images and your own claim.
IMAGE = "sandbox.local/stand-in-trainer:1"

form = TaoJobForm(
    jobs={
        "Object detection (DINO)": "jobs/dino.yaml",
        "Image classification": {
            "image": IMAGE,
            "command": "classification_pyt train -e {config_path}",
            "spec": {
                "train": {"num_epochs": 6, "optim": {"lr": 2e-4}},
                "dataset": {"batch_size": 8},
                "stand_in": {"seconds_per_epoch": 0},
            },
            "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
            "results_root": "/data/results",
        },
    },
    images=[IMAGE],
    spec={
        "train.num_epochs": "Passes over the data.",
        "train.optim.lr": "The learning rate, such as 2e-4.",
        "dataset.batch_size": "Samples per GPU and step.",
        "stand_in.seconds_per_epoch": "Slows the sandbox's stand-in trainer down, so that you can watch it.",
    },
    data_paths={"train.resume_training_checkpoint_path": "A checkpoint to continue from."},
    data_roots=["/data"],
    max_gpus=8,
    max_nodes=4,
)

with DAG("tao_manual", params=form.params, tags=["tao"], doc_md=__doc__):
    chosen = form.choose()
    TaoJobTaskGroup(group_id="train", job=chosen.job, overrides=chosen.overrides)
