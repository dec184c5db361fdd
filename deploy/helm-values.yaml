# Values for Airflow's Helm chart. Change the image, the address and the bucket. docs/production.md has the steps.

# The stage `airflow` of deploy/Dockerfile. Unlike `images.airflow`, these also reach the template of the tasks' pods.
defaultAirflowRepository: registry.example.com/airflow-with-tao
defaultAirflowTag: "3.3.2"
airflowVersion: "3.3.2"

triggerer:
  enabled: true

# The store's Connection, in every component.
secret:
  - {envName: AIRFLOW_CONN_TAO_STORE, secretName: tao-store, secretKey: connection}

config:
  api:
    # Notices link to it, and the janitor knows this Airflow's jobs by it.
    base_url: https://airflow.example.com
  tao:
    store: s3://tao_store@bucket/tao
    namespace: tao-jobs
    # Keep the quotes. The chart would write a mapping as `map[...]`, which is not JSON.
    job_defaults: '{"image_pull_secret": "ngc"}'
