# One image for the server, its executors and the gateway. From the repository's root:
#   docker build -f deploy/Dockerfile -t sparkloom .
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/*

# For NVIDIA GPUs: --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# For a gateway, take the upstream's.
ARG SPARK_VERSION=4.3
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch>=2.13"
RUN --mount=target=/source pip install --no-cache-dir "/source[server,openvino]" "pyspark==$SPARK_VERSION.*"

COPY --chmod=755 deploy/entrypoint.sh /usr/local/bin/entrypoint.sh
# Spark's own images use this number too.
RUN useradd --uid 185 --create-home sparkloom
USER 185
WORKDIR /home/sparkloom
ENTRYPOINT ["tini", "--", "entrypoint.sh"]
CMD ["serve"]
