# docker build -t trtllm-export .                    converts, builds and serves, on a GPU
# docker build -t trtllm-export:cpu --target cpu .   converts and verifies, anywhere

FROM python:3.12-slim-bookworm AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY model_maps model_maps
COPY trtllm_export trtllm_export
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


FROM python:3.12-slim-bookworm AS cpu
# PyPI's torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[runtime,cloud]"
# Any --user works: an id without an account still gets a name and a home that it can write to.
ENV HOME=/tmp USER=trtllm-export PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["trtllm-export"]
CMD ["--help"]


FROM nvcr.io/nvidia/tensorrt-llm/release:1.2.1 AS gpu
# Every package in the image is held at its version, so pip adds what is missing or fails; it can replace nothing.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip list --format=freeze > /tmp/held.txt \
    && pip install --no-cache-dir --constraint /tmp/held.txt "$(echo /wheel/*.whl)[runtime,plot,cloud]" \
    && rm /tmp/held.txt
ENV HOME=/tmp USER=trtllm-export PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
# NVIDIA's BASH_ENV script, which any bash runs as it starts, sets up CUDA's forward compatibility and library paths.
ENTRYPOINT ["/bin/bash", "-c", "exec trtllm-export \"$@\"", "trtllm-export"]
CMD ["--help"]
