# From the repository's root: docker build -f deploy/Dockerfile -t tiercache .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml hatch_build.py README.md ./
COPY tiercache tiercache
COPY adapters adapters
# The extras log in to Google Cloud and Azure, and let `tiercache warm` open every format.
RUN python -m venv /opt/tiercache \
    && /opt/tiercache/bin/pip install --no-cache-dir '.[gcs,azure,fsspec,parquet,delta,hdf5,tfrecord,zstd,mds,litdata,text,video]'

FROM python:3.12-slim
RUN groupadd --gid 10001 tiercache \
    && useradd --uid 10001 --gid 10001 --create-home tiercache \
    && install -d -o 10001 -g 10001 -m 0700 /var/cache/tiercache
COPY --from=build /opt/tiercache /opt/tiercache
# The last two keep idle threads and their heaps out of the memory limit.
ENV PATH=/opt/tiercache/bin:$PATH \
    TIERCACHE_DIR=/var/cache/tiercache \
    TIERCACHE_LISTEN=0.0.0.0:9477 \
    TIERCACHE_LOG_FORMAT=json \
    OPENBLAS_NUM_THREADS=1 \
    MALLOC_ARENA_MAX=2
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /var/cache/tiercache
EXPOSE 9477
ENTRYPOINT ["tiercache"]
CMD ["serve"]
