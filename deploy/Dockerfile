# From the root of a clone:
#   docker build -f deploy/Dockerfile -t kvstore:0.1.0 .
#   docker build -f deploy/Dockerfile -t kvstore-vllm:0.1.0 --target engine .
ARG ENGINE=vllm/vllm-openai:v0.36.0

FROM python:3.11-bookworm AS build
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/kvstore \
 && /opt/kvstore/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
 && /opt/kvstore/bin/pip install --no-cache-dir --constraint requirements.txt /wheels/*.whl

# An engine's own image with the connectors added. Its torch and Triton stay as they are.
FROM ${ENGINE} AS engine
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl

FROM python:3.11-slim-bookworm AS daemon
COPY --from=build /opt/kvstore /opt/kvstore
ENV PATH=/opt/kvstore/bin:$PATH
USER 10001:10001
HEALTHCHECK --start-period=15m CMD ["kvstore", "status"]
ENTRYPOINT ["kvstore-server"]
