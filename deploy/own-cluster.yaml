# Uses your cluster instead of k3s:
#   CLUSTER_KUBECONFIG=/path/to/kubeconfig docker compose -f docker-compose.yaml -f deploy/own-cluster.yaml up --build --wait
x-real-images: &real-images
  environment:
    # Empty means the default, which a cluster can pull.
    AIRFLOW__TAO__TRANSFER_IMAGE: ${TAO_TRANSFER_IMAGE:-}

services:
  k3s:
    profiles: [unused]
  init:
    environment:
      CLUSTER_KUBECONFIG: /cluster/kubeconfig
      TRIAL_SERVER: ""
    volumes: !override
      - type: bind
        source: ${CLUSTER_KUBECONFIG:?must be the absolute path of a kubeconfig}
        target: /cluster/kubeconfig
        read_only: true
        bind: {create_host_path: false}
    depends_on:
      k3s: !reset null
  api-server: *real-images
  scheduler: *real-images
  dag-processor: *real-images
  triggerer: *real-images
  worker: *real-images
