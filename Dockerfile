# docker build -t lorafleet:0.1.0 .
# PyPI's torch brings its own CUDA 13 libraries, which need NVIDIA's driver 580 or later. For an older
# driver, or for a small image without CUDA, add
#   --build-arg TORCH_INDEX=<the index of PyTorch's CUDA 12 builds, or of its CPU builds>
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with gcc as it runs. redis-server is for `lorafleet serve` alone.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home lorafleet

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# GKE mounts the driver here. Docker's --gpus and NVIDIA's own runtime put it where it is found anyway.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

RUN --mount=target=/source,rw pip install '/source[s3]'
COPY examples/pirate /opt/lorafleet/examples/pirate

USER 1000
WORKDIR /home/lorafleet
EXPOSE 8000
ENTRYPOINT ["lorafleet"]
CMD ["--help"]
