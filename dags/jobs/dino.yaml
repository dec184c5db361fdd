# Runs as it is on the sandbox. On a GPU cluster, use nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt and your own claim.
image: sandbox.local/stand-in-trainer:1
command: dino train -e {config_path}
spec_file: ../specs/dino.yaml
gpu_count: 2
volumes: [{claim: tao-data, mount_path: /data}]
results_root: /data/results
