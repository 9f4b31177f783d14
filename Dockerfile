# The image of kuberay.yaml and cluster.yaml: docker build --tag my-registry/recam .
FROM rayproject/ray:2.61.0-py311-gpu

COPY --chown=ray constraints.txt pyproject.toml README.md /tmp/recam/
COPY --chown=ray recam /tmp/recam/recam
RUN pip install --no-cache-dir --constraint /tmp/recam/constraints.txt '/tmp/recam[delta,iceberg]'
