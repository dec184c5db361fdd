# The sandbox's images, which are in no registry. The example DAGs name them.
FROM python:3.11.14-slim-bookworm AS stand-ins
RUN apt-get update && apt-get install --yes --no-install-recommends busybox-static
WORKDIR /source
COPY requirements.lock .
RUN pip install --no-cache-dir --constraint requirements.lock py-rattler
COPY tao_airflow/__init__.py tao_airflow/errors.py tao_airflow/
COPY tao_airflow_sandbox tao_airflow_sandbox
COPY deploy/save_images.py .
RUN python save_images.py /images

FROM rancher/k3s:v1.34.3-k3s1 AS k3s
COPY --from=stand-ins /images /images
# k3s imports what it finds in that folder, which is on a volume. It sets up cgroup v2 only as process 1, hence exec.
ENTRYPOINT ["/bin/sh", "-c", "to=/var/lib/rancher/k3s/agent/images; mkdir -p $to && cp /images/* $to && exec /bin/k3s \"$@\"", "k3s"]

FROM apache/airflow:3.3.2-python3.11 AS airflow
COPY --chown=airflow:0 pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=airflow:0 tao_airflow /tmp/source/tao_airflow
COPY --chown=airflow:0 tao_airflow_sandbox /tmp/source/tao_airflow_sandbox
COPY --chown=airflow:0 templates /tmp/source/templates
# Naming Airflow's version keeps pip from changing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/source[s3,sweep]"
COPY --chown=airflow:0 deploy/prepare.py /opt/deploy/
