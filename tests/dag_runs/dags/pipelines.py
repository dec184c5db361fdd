from airflow.sdk import DAG, Asset

from tao_airflow import TaoPipelineTaskGroup

TRAINER = "sandbox.local/stand-in-trainer:1"

with DAG("pipeline_classifier"):
    TaoPipelineTaskGroup(
        "model",
        job={
            "image": TRAINER,
            "command": "classification_pyt train -e {config_path} dataset.num_classes=5",
            "spec": {
                "results_dir": "???",
                "encryption_key": "${oc.env:MODEL_KEY}",
                "train": {"num_epochs": 2},
                "export": {"checkpoint": "???", "onnx_file": "${results_dir}/classifier.onnx"},
            },
            "secrets": {"MODEL_KEY": "variable:pipeline_key"},
            "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
        },
        # What a form or an XCom brings must not be rendered again on its way to a later stage.
        overrides={"results_dir": "/data/results/{{ dag_run.conf.folder }}"},
        stages=["train", "export"],
        threshold="val_acc_1 > 0.3",
        default_args={"deferrable": False},
    )

with DAG("pipeline_on_s3"):
    TaoPipelineTaskGroup(
        "model",
        job={
            "image": TRAINER,
            "command": "dino train -e {config_path}",
            "spec": {"train": {"num_epochs": 2}},
            "results_root": "s3://{{ dag_run.conf.bucket }}/results",
            "s3_conn_id": "pipeline_bucket",
        },
        stage_overrides={"gen_trt_engine": {"image": TRAINER}},
        default_args={"deferrable": False},
    )

with DAG("pipeline_from_checkpoint"):
    TaoPipelineTaskGroup(
        "model",
        job={
            "image": TRAINER,
            "command": "classification_pyt train -e {config_path}",
            "spec": {"dataset": {"train_dataset": {"images_dir": "???"}}},
            "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
            "results_root": "/data/results",
        },
        from_checkpoint="{{ dag_run.conf.checkpoint }}",
        stages=["evaluate", "export"],
        threshold="val_acc_1 > 0.3",
        default_args={"deferrable": False},
    )

with DAG("pipeline_of_own_commands"):
    TaoPipelineTaskGroup(
        "model",
        job={
            "image": TRAINER,
            "gpu_count": 0,
            "results_root": "s3://{{ dag_run.conf.bucket }}/results",
            "s3_conn_id": "own_pipeline_bucket",
        },
        stages={
            "prepare": {"command": "echo 0.95 > {rows}", "outputs": {"rows": "data/rows.txt"}},
            "train": {
                "command": "cd {results_dir} && mkdir step-1 && cp {prepare.results_dir}/data/rows.txt step-1/weights",
                "checkpoint": "step-*",
            },
            "evaluate": {
                "command": "cp {checkpoint}/weights {report} && echo accuracy=$(cat {report})",
                "log_metrics": {"accuracy": "accuracy=([0-9.]+)"},
                "outputs": {"report": "report.txt"},
                "threshold": "accuracy >= {{ dag_run.conf.least }}",
            },
        },
        outlets=[Asset("own_model")],
        default_args={"deferrable": False},
    )

with DAG("pipeline_cached"):
    TaoPipelineTaskGroup(
        "model",
        job={
            "image": TRAINER,
            "command": "classification_pyt train -e {config_path}",
            "spec": {"train": {"num_epochs": 2}},
            "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
            "results_root": "/data/results/{{ dag_run.conf.folder }}",
            "cache": True,
        },
        stages=["train", "export"],
        stage_overrides={"export": {"env_vars": {"VARIANT": "{{ dag_run.conf.variant }}"}}},
        default_args={"deferrable": False},
    )
