# From the repository's root: docker build -f deploy/Dockerfile -t stream-ftrl .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY stream_ftrl stream_ftrl
RUN python -m venv /opt/stream-ftrl \
    && /opt/stream-ftrl/bin/pip install --no-cache-dir --constraint constraints.txt '.[avro,msk,protobuf,serve]'
RUN cd /opt/stream-ftrl \
    && NUMBA_CACHE_DIR=/opt/stream-ftrl/kernels bin/python -m stream_ftrl.tools.warmup
COPY --chmod=755 deploy/start /opt/stream-ftrl/bin/start

FROM python:3.12-slim
COPY --from=build /opt/stream-ftrl /opt/stream-ftrl
ENV PATH=/opt/stream-ftrl/bin:$PATH NUMBA_CACHE_DIR=/tmp/kernels PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8000 8080
ENTRYPOINT ["start"]
CMD ["run", "-c", "/etc/stream-ftrl/config.yaml"]
