# Any image with PyTorch Lightning and scikit-learn will do. This is the sandbox's.
image: sandbox.local/tao-cpu:7.3.0-pyt
code: ../trainer/
volumes: [{claim: tao-data, mount_path: /data}]
results_root: /data/results
