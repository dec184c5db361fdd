# Airflow, a store and a small Kubernetes on one machine: `python3 deploy/make_env.py && docker compose up --build --wait`,
# then http://localhost:8080 as admin, with the AIRFLOW_PASSWORD in .env. docs/compose.md says more.
name: tao-airflow

x-settings: &settings
  AIRFLOW__API__BASE_URL: http://localhost:${AIRFLOW_PORT:-8080}
  AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET:?run deploy/make_env.py}
  AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_SECRET:?run deploy/make_env.py}
  AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run deploy/make_env.py}@redis:6379/0
  AIRFLOW__CELERY__RESULT_BACKEND: db+postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?run deploy/make_env.py}@postgres:5432/airflow
  # A task that waits is deferred, and holds no slot.
  AIRFLOW__CELERY__WORKER_CONCURRENCY: "4"
  AIRFLOW__CORE__AUTH_MANAGER: airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__EXECUTOR: CeleryExecutor
  AIRFLOW__CORE__FERNET_KEY: ${AIRFLOW_FERNET_KEY:?run deploy/make_env.py}
  AIRFLOW__CORE__LOAD_EXAMPLES: "False"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /opt/airflow/passwords.json
  AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL: "30"
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?run deploy/make_env.py}@postgres:5432/airflow
  AIRFLOW__TAO__NAMESPACE: ${TAO_K8S_NAMESPACE:-tao}
  AIRFLOW__TAO__STORE: s3://tao_store@tao/store
  AIRFLOW__TAO__TRANSFER_IMAGE: sandbox.local/rclone:1
  AIRFLOW_CONN_TAO_STORE: >-
    {"conn_type": "aws", "login": "tao", "password": "${MINIO_PASSWORD:?run deploy/make_env.py}",
    "extra": {"endpoint_url": "http://minio:9000", "region_name": "us-east-1"}}

x-airflow: &airflow
  build: {context: ., dockerfile: deploy/Dockerfile, target: airflow}
  environment: *settings
  volumes: ["./dags:/opt/airflow/dags:ro", "task-logs:/opt/airflow/logs"]
  depends_on:
    init: {condition: service_completed_successfully}
    api-server: {condition: service_healthy}

x-often: &often {interval: 5s, timeout: 10s, retries: 5, start_period: 5m}
# These checks load Airflow, which takes seconds.
x-seldom: &seldom {interval: 30s, timeout: 60s, retries: 5, start_period: 5m}

services:
  postgres:
    image: postgres:17.10
    environment: {POSTGRES_USER: airflow, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?run deploy/make_env.py}"}
    volumes: ["postgres:/var/lib/postgresql/data"]
    # Over TCP, because the server that makes the database listens on its socket only.
    healthcheck: {<<: *often, test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]}

  redis:
    image: redis:8.8.0
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?run deploy/make_env.py}"]
    environment: {REDISCLI_AUTH: "${REDIS_PASSWORD}"}
    healthcheck: {<<: *often, test: [CMD, redis-cli, ping]}

  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z}
    command: [server, /data, "--console-address=:9001"]
    environment:
      MINIO_ROOT_USER: tao
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?run deploy/make_env.py}
    ports: ["127.0.0.1:9000:9000", "127.0.0.1:9001:9001"]
    volumes: ["minio:/data"]
    healthcheck: {<<: *often, test: [CMD, mc, ready, local]}

  k3s:
    build: {context: ., dockerfile: deploy/Dockerfile, target: k3s}
    command:
      - server
      - --disable=traefik,servicelb,metrics-server,local-storage
      # That controller stops k3s when the container gets another address.
      - --disable-network-policy
      - --tls-san=k3s
    hostname: k3s
    privileged: true
    tmpfs: [/run, /var/run]
    volumes: ["k3s:/var/lib/rancher/k3s", "k3s-config:/etc/rancher", "results:/tao-data"]
    healthcheck:
      <<: *often
      test:
        - CMD-SHELL
        - kubectl get --raw /api/v1/nodes/k3s/proxy/healthz && kubectl wait --for=condition=Ready --timeout=0 node/k3s

  init:
    <<: *airflow
    command: [bash, -c, "airflow db migrate && python /opt/deploy/prepare.py"]
    environment:
      <<: *settings
      CLUSTER_KUBECONFIG: /cluster/k3s/k3s.yaml
      TRIAL_SERVER: https://k3s:6443
      TRIAL_VOLUME: /tao-data
    # Only its owner and root can read a kubeconfig.
    user: "0:0"
    volumes: ["k3s-config:/cluster:ro"]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      minio: {condition: service_healthy}
      k3s: {condition: service_healthy}

  api-server:
    <<: *airflow
    command:
      - bash
      - -c
      - printenv PASSWORDS >"$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE" && exec airflow api-server
    environment:
      <<: *settings
      PASSWORDS: '{"admin": "${AIRFLOW_PASSWORD:?run deploy/make_env.py}"}'
    ports: ["127.0.0.1:${AIRFLOW_PORT:-8080}:8080"]
    depends_on:
      init: {condition: service_completed_successfully}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:8080/api/v2/monitor/health')"]

  scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck: {<<: *seldom, test: [CMD, airflow, jobs, check, --job-type=SchedulerJob, --local]}

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck: {<<: *seldom, test: [CMD, airflow, jobs, check, --job-type=DagProcessorJob, --local]}

  triggerer:
    <<: *airflow
    command: [airflow, triggerer, --skip-serve-logs]
    healthcheck: {<<: *seldom, test: [CMD, airflow, jobs, check, --job-type=TriggererJob, --local]}

  worker:
    <<: *airflow
    command: [airflow, celery, worker, --skip-serve-logs]
    environment:
      <<: *settings
      # Signals go to Celery alone, which then lets its tasks finish.
      DUMB_INIT_SETSID: "0"
    healthcheck:
      <<: *seldom
      test: [CMD, celery, --app=airflow.providers.celery.executors.celery_executor.app, inspect, ping, --timeout=20]

volumes:
  postgres:
  minio:
  k3s:
  k3s-config:
  results:
  task-logs:
