# A three-node cluster: `docker compose up -d --wait`. docs/compose.md describes it, and its variables.
name: muster

x-environment: &environment
  # Each is passed on only if it is set.
  MUSTER_LOG:
  MUSTER_LOG_FORMAT:
  OTEL_BSP_SCHEDULE_DELAY:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_EXPORTER_OTLP_METRICS_ENDPOINT:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_TIMEOUT:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_PROMETHEUS_HOST:
  OTEL_EXPORTER_PROMETHEUS_PORT:
  OTEL_METRICS_EXPORTER:
  OTEL_METRIC_EXPORT_INTERVAL:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_SDK_DISABLED:
  OTEL_TRACES_EXPORTER:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-confined: &confined
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 2m

x-service: &service
  <<: *confined
  restart: unless-stopped
  environment: *environment
  networks: [cluster]
  depends_on:
    store: {condition: service_started}
  healthcheck:
    <<: *health
    test: [CMD, muster, health, "127.0.0.1:7000", --credentials, /pki]

x-node: &node
  image: muster.local/node:${MUSTER_TAG:-latest}
  pull_policy: never
  restart: unless-stopped
  environment: *environment
  # What nested containers need. It is less than `privileged`, which some hosts cannot grant, but still root on the host.
  cap_add: [DAC_READ_SEARCH, NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
  security_opt: [apparmor=unconfined, seccomp=unconfined]
  cgroup: private
  # A node that starts again must find this empty, as a machine does after a reboot.
  tmpfs: ["/run:exec,dev,suid"]
  command:
    - https://node-controller:6444
    - --token-file=/join/token
    - --data-dir=/var/lib/muster
    - --runtime=cri
    - --image-dir=/images
  depends_on:
    node-controller: {condition: service_healthy}
  healthcheck:
    <<: *health
    test:
      - CMD-SHELL
      - >-
        muster health 127.0.0.1:10250 --credentials /var/lib/muster/pki/kubelet &&
        muster health 127.0.0.1:10249 --credentials /var/lib/muster/pki/proxy

services:
  # Runs to its end before the others start. No other container mounts more than its own credentials.
  bootstrap:
    <<: *confined
    image: muster.local/bootstrap:${MUSTER_TAG:-latest}
    build: {context: ., target: bootstrap}
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    command:
      - --pki-dir=/pki
      - --client-dir=/checkout/.muster/compose
      - --owner-of=/checkout/docker-compose.yml
      - --server=https://127.0.0.1:${MUSTER_API_PORT:-7443}
    volumes:
      - ./docker-compose.yml:/checkout/docker-compose.yml:ro
      - ./.muster:/checkout/.muster
      - ca:/pki/ca
      - join-token:/pki/join
      - store-pki:/pki/store
      - gateway-pki:/pki/gateway
      - node-controller-pki:/pki/node-controller
      - replication-controller-pki:/pki/replication-controller
      - controllers-pki:/pki/controllers
      - scheduler-pki:/pki/scheduler

  etcd:
    <<: *confined
    image: muster.local/etcd:${MUSTER_TAG:-latest}
    build: {context: ., target: etcd}
    restart: unless-stopped
    command:
      - --data-dir=/data/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    networks: [etcd]
    volumes: ["etcd:/data"]
    healthcheck:
      <<: *health
      test: [CMD, etcdctl, endpoint, health]

  store:
    <<: *service
    image: muster.local/store:${MUSTER_TAG:-latest}
    build: {context: ., target: store}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --renew-from=node-controller:7000
      - --etcd=http://etcd:2379
      - --encryption-key-file=/pki/secrets.key
    networks: [cluster, etcd]
    # It alone is on both networks, and must not be a way from one to the other.
    sysctls: {net.ipv4.ip_forward: 0}
    ports: ["127.0.0.1:${MUSTER_STORE_PORT:-7001}:7000"]
    volumes: ["store-pki:/pki"]
    depends_on:
      bootstrap: {condition: service_completed_successfully}
      etcd: {condition: service_started}

  gateway:
    <<: *service
    image: muster.local/gateway:${MUSTER_TAG:-latest}
    build: {context: ., target: gateway}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --renew-from=node-controller:7000
      - --store=store:7000
      - --https-listen=0.0.0.0:6443
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.0}.10"}
    ports:
      - 127.0.0.1:${MUSTER_API_PORT:-7443}:6443
      - 127.0.0.1:${MUSTER_GATEWAY_PORT:-7002}:7000
    volumes: ["gateway-pki:/pki"]

  node-controller:
    <<: *service
    image: muster.local/node-controller:${MUSTER_TAG:-latest}
    build: {context: ., target: node-controller}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --store=store:7000
      - --ca-dir=/ca
      - --join-listen=0.0.0.0:6444
      - --advertise-store=store:7000
      - --advertise-renewal=node-controller:7000
    ports: ["127.0.0.1:${MUSTER_NODE_CONTROLLER_PORT:-7003}:7000"]
    volumes: ["node-controller-pki:/pki", "ca:/ca"]

  replication-controller:
    <<: *service
    image: muster.local/replication-controller:${MUSTER_TAG:-latest}
    build: {context: ., target: replication-controller}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --renew-from=node-controller:7000
      - --store=store:7000
    ports: ["127.0.0.1:${MUSTER_REPLICATION_CONTROLLER_PORT:-7004}:7000"]
    volumes: ["replication-controller-pki:/pki"]

  controllers:
    <<: *service
    image: muster.local/controllers:${MUSTER_TAG:-latest}
    build: {context: ., target: controllers}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --renew-from=node-controller:7000
      - --store=store:7000
      - --advertise-api=${MUSTER_SUBNET:-10.213.0}.10:6443
    ports: ["127.0.0.1:${MUSTER_CONTROLLERS_PORT:-7005}:7000"]
    volumes: ["controllers-pki:/pki"]

  scheduler:
    <<: *service
    image: muster.local/scheduler:${MUSTER_TAG:-latest}
    build: {context: ., target: scheduler}
    command:
      - --listen=0.0.0.0:7000
      - --credentials=/pki
      - --renew-from=node-controller:7000
      - --store=store:7000
    ports: ["127.0.0.1:${MUSTER_SCHEDULER_PORT:-7006}:7000"]
    volumes: ["scheduler-pki:/pki"]

  node-1:
    <<: *node
    # The other nodes use the image that this one builds.
    build: {context: ., target: node}
    hostname: node-1
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.0}.11"}
    ports: ["127.0.0.1:${MUSTER_NODE_1_PORT:-7011}:10250"]
    volumes: ["node-1:/var/lib/muster", "join-token:/join:ro", "./.muster/compose/images:/images:ro"]

  node-2:
    <<: *node
    hostname: node-2
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.0}.12"}
    ports: ["127.0.0.1:${MUSTER_NODE_2_PORT:-7012}:10250"]
    volumes: ["node-2:/var/lib/muster", "join-token:/join:ro", "./.muster/compose/images:/images:ro"]

  node-3:
    <<: *node
    hostname: node-3
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.0}.13"}
    ports: ["127.0.0.1:${MUSTER_NODE_3_PORT:-7013}:10250"]
    volumes: ["node-3:/var/lib/muster", "join-token:/join:ro", "./.muster/compose/images:/images:ro"]

  # Joins as a machine of your own would, with a token that you give it.
  node-4:
    <<: *node
    profiles: [node-4]
    # A refused token stays refused.
    restart: "no"
    hostname: node-4
    command:
      - https://node-controller:6444
      - --token=${MUSTER_TOKEN:-}
      - --data-dir=/var/lib/muster
      - --runtime=cri
      - --image-dir=/images
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.0}.14"}
    ports: ["127.0.0.1:${MUSTER_NODE_4_PORT:-7014}:10250"]
    volumes: ["node-4:/var/lib/muster", "./.muster/compose/images:/images:ro"]

  jaeger:
    <<: *confined
    profiles: [jaeger]
    image: muster.local/jaeger:${MUSTER_TAG:-latest}
    build: {context: ., target: jaeger}
    restart: unless-stopped
    environment: {MEMORY_MAX_TRACES: 10000}
    networks: [cluster]
    ports: ["127.0.0.1:${MUSTER_JAEGER_PORT:-16686}:16686"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:14269/"]

networks:
  # Not `internal`: Docker would then drop pods' packets, whose addresses are outside the subnet.
  cluster:
    ipam:
      config:
        # Nodes and the gateway have fixed addresses, since routes and endpoints name them. Docker picks from the rest.
        - subnet: ${MUSTER_SUBNET:-10.213.0}.0/24
          ip_range: ${MUSTER_SUBNET:-10.213.0}.128/25
          gateway: ${MUSTER_SUBNET:-10.213.0}.1
  etcd:
    internal: true

volumes:
  ca:
  join-token:
  etcd:
  store-pki:
  gateway-pki:
  node-controller-pki:
  replication-controller-pki:
  controllers-pki:
  scheduler-pki:
  node-1:
  node-2:
  node-3:
  node-4:
