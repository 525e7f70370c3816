# docker build --target cuda|rocm|cpu -t tessera .    See docs/guide/docker.md.

ARG BASE=docker.io/library/debian:13.1-slim
ARG CUDA_BASE=docker.io/nvidia/cuda:12.9.1-devel-ubuntu24.04
ARG ROCM_BASE=docker.io/rocm/dev-ubuntu-24.04:7.2.1-complete
ARG MICROMAMBA=docker.io/mambaorg/micromamba:2.3.2

FROM $MICROMAMBA AS micromamba

FROM $CUDA_BASE AS build-cuda
ARG CUDA_ARCHS=80,86,89,90a,120
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src
RUN BACKEND=cuda /src/deploy/bundle.sh /bundle

FROM $ROCM_BASE AS build-rocm
ARG HIP_ARCHS=gfx1100,gfx1101,gfx1102,gfx1150,gfx1151,gfx1200,gfx1201
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src
RUN BACKEND=hip /src/deploy/bundle.sh /bundle

FROM $BASE AS build-cpu
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src
RUN BACKEND=cpu /src/deploy/bundle.sh /bundle

# Its C library must be no older than that of any build stage.
FROM $BASE AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl passwd tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tessera \
    && install -d -o tessera -g tessera /models
ENV PATH=/opt/tessera/bin:$PATH HF_HOME=/models/huggingface TESSERA_HOST=0.0.0.0 TESSERA_PORT=8080
USER 1000:1000
WORKDIR /models
VOLUME /models
EXPOSE 8080
# The first start may have a large model to download.
HEALTHCHECK --interval=15s --start-period=30m \
    CMD curl -fsS --noproxy '*' "http://127.0.0.1:$TESSERA_PORT/health"
# As process 1, tessera would ignore every signal that it has no handler for.
ENTRYPOINT ["tini", "--", "tessera"]
CMD ["serve"]

FROM runtime AS cuda
# The NVIDIA Container Toolkit then adds the driver. CUDA's runtime is linked in.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=12.8"
COPY --from=build-cuda /bundle /

FROM runtime AS rocm
COPY --from=build-rocm /bundle /

FROM runtime AS cpu
COPY --from=build-cpu /bundle /
