# From the repository's root:  docker build -f deploy/Dockerfile -t gpu-regime .
# BASE needs Python 3.11 or later with venv, and glibc, which NVIDIA's library is linked against.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# pip lives in an environment of its own, so that ours holds only what the daemon imports.
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/gpu-regime
COPY LICENSE README.md pyproject.toml requirements-dev.txt /src/
COPY exporter /src/exporter
# As constraints, the lock file pins our dependencies and installs none of the development tools.
RUN /opt/pip/bin/pip --python /opt/gpu-regime/bin/python install --no-cache-dir \
    --only-binary :all: --constraint /src/requirements-dev.txt /src

FROM ${BASE}
LABEL org.opencontainers.image.title="gpu-regime" \
      org.opencontainers.image.description="Tells whether each NVIDIA GPU is compute-, memory- or latency-bound" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/gpu-regime /opt/gpu-regime
# NVIDIA's runtime reads the last two: every GPU, and NVML without CUDA.
ENV PATH=/opt/gpu-regime/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=utility
USER 65532:65532
EXPOSE 10940
ENTRYPOINT ["gpu-regime"]
CMD ["serve"]
