# One image for the service and for Ray nodes; docs/clusters.md shows how to run each.
#   docker build -t gsbp-ray .                                    (CUDA; runs on CPUs too)
#   docker build -t gsbp-ray --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
FROM python:3.11-slim-bookworm

# Triton compiles a small launcher for each kernel at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 gsbp

WORKDIR /opt/gsbp-ray
COPY constraints.txt ./
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir --constraint constraints.txt \
    ${TORCH_INDEX:+--index-url="$TORCH_INDEX"} torch==2.14.1 torchvision==0.29.1

COPY pyproject.toml README.md LICENSE ./
COPY gsbp_ray gsbp_ray
COPY api api
RUN pip install --no-cache-dir --constraint constraints.txt ".[heif,mlflow,postgres,qlora,timm,wandb]"

USER 1000
WORKDIR /home/gsbp
COPY jobs jobs
ENV GSBP_HOME=/home/gsbp/state GSBP_HOST=0.0.0.0 GSBP_PORT=8000
RUN mkdir "$GSBP_HOME"
VOLUME /home/gsbp/state
EXPOSE 8000

HEALTHCHECK --start-period=120s --timeout=15s CMD ["python", "-m", "gsbp_ray.cli.health_check"]
CMD ["gsbp", "serve"]
