# Every image of docker-compose.yml, each a target. `cargo xtask images` replaces these bases with local ones.
# It uses nothing that needs BuildKit. The classic builder runs every stage above its target, so the optional one is last.
ARG BUILD_BASE=rust:1.95-bookworm
ARG SERVICE_BASE=gcr.io/distroless/cc-debian12
ARG NODE_BASE=debian:bookworm-slim
ARG ETCD_BASE=quay.io/coreos/etcd:v3.5.21
ARG JAEGER_BASE=jaegertracing/all-in-one:1.76.0

FROM ${BUILD_BASE} AS build
COPY . /src
# A local base brings the binary with it.
RUN mkdir /empty && if [ ! -x /out/bin/muster ]; then \
      cargo install --locked --path /src --root /out --target-dir /tmp/target && rm -r /tmp/target; \
    fi

# The control plane's images share all their layers: the C library and the binary, with no shell.
FROM ${SERVICE_BASE} AS service
COPY --from=build /out/bin/muster /usr/local/bin/muster
USER 65532:65532

FROM service AS bootstrap
ENTRYPOINT ["muster", "bootstrap"]

FROM service AS store
ENTRYPOINT ["muster", "store"]

FROM service AS gateway
ENTRYPOINT ["muster", "gateway"]

FROM service AS node-controller
ENTRYPOINT ["muster", "node-controller"]

FROM service AS replication-controller
ENTRYPOINT ["muster", "replication-controller"]

FROM service AS controllers
ENTRYPOINT ["muster", "controllers"]

FROM service AS scheduler
ENTRYPOINT ["muster", "scheduler"]

FROM ${NODE_BASE} AS node
# A local base has these already: see xtask/src/images/bases.rs.
RUN if ! command -v containerd; then \
      apt-get update && apt-get install -y --no-install-recommends \
        ca-certificates containerd containernetworking-plugins iproute2 iptables nftables runc tini && \
      rm -r /var/lib/apt/lists/*; \
    fi
COPY docker/node-entrypoint.sh /usr/local/bin/node-entrypoint
COPY --from=build /out/bin/muster /usr/local/bin/muster
ENTRYPOINT ["node-entrypoint", "muster", "join"]

FROM ${ETCD_BASE} AS etcd
# A new volume takes its owner from this folder.
COPY --from=build --chown=65532:65532 /empty /data
USER 65532:65532
ENTRYPOINT ["etcd"]

FROM ${JAEGER_BASE} AS jaeger
ENV COLLECTOR_OTLP_ENABLED=true COLLECTOR_OTLP_HTTP_HOST_PORT=:4318 COLLECTOR_OTLP_GRPC_HOST_PORT=:4317
