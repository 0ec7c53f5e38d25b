# Three control-plane machines and three nodes: `docker compose -f docker/replicated.yml up -d --wait`.
# docs/compose.md describes it. A machine is a network namespace, which an etcd member and one of each service share.
name: muster-replicated

x-common: &common
  pull_policy: never
  restart: unless-stopped
  # Each is passed on only if it is set.
  environment: {MUSTER_LOG: null, MUSTER_LOG_FORMAT: null, OTEL_EXPORTER_OTLP_ENDPOINT: null}

x-confined: &confined
  <<: *common
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health {interval: 5s, timeout: 10s, retries: 3, start_period: 2m}

x-addresses:
  - &key --encryption-key-file=secrets.key
  - &stores --store=${MUSTER_SUBNET:-10.213.1}.21:7001,${MUSTER_SUBNET:-10.213.1}.22:7001,${MUSTER_SUBNET:-10.213.1}.23:7001
  - &renewal --renew-from=${MUSTER_SUBNET:-10.213.1}.21:7003,${MUSTER_SUBNET:-10.213.1}.22:7003,${MUSTER_SUBNET:-10.213.1}.23:7003
  - &members --etcd=http://${MUSTER_SUBNET:-10.213.1}.221:2379,http://${MUSTER_SUBNET:-10.213.1}.222:2379,http://${MUSTER_SUBNET:-10.213.1}.223:2379
  - &peers --initial-cluster=1=http://${MUSTER_SUBNET:-10.213.1}.221:2380,2=http://${MUSTER_SUBNET:-10.213.1}.222:2380,3=http://${MUSTER_SUBNET:-10.213.1}.223:2380

# A replica's credentials are in its working folder.
x-machines:
  - &on-1
    <<: *confined
    network_mode: service:machine-1
    working_dir: /pki/machine-1
    depends_on: {bootstrap: {condition: service_completed_successfully}}
  - &on-2 {<<: *on-1, network_mode: "service:machine-2", working_dir: /pki/machine-2}
  - &on-3 {<<: *on-1, network_mode: "service:machine-3", working_dir: /pki/machine-3}

x-roles:
  - &machine
    <<: *confined
    image: muster.local/node:${MUSTER_TAG:-latest}
    entrypoint: [tini, --, sleep, 9999d]
    # To cut it off with `nft`.
    cap_add: [NET_ADMIN]
    # It is on both networks, and must not be a way from one to the other.
    sysctls: {net.ipv4.ip_forward: 0}
  - &etcd
    image: muster.local/etcd:${MUSTER_TAG:-latest}
    working_dir: /data
    # With pre-votes, which are the default from etcd 3.5 on, a member that returns does not force an election.
    environment: {ETCD_DATA_DIR: /data/etcd, ETCD_PRE_VOTE: "true"}
  - &store
    image: muster.local/store:${MUSTER_TAG:-latest}
    volumes: ["store-pki:/pki"]
  - &gateway
    image: muster.local/gateway:${MUSTER_TAG:-latest}
    command: ["--listen=0.0.0.0:7002", --credentials=., *renewal, *stores, "--https-listen=0.0.0.0:6443"]
    volumes: ["gateway-pki:/pki"]
    healthcheck: {<<: *health, test: [CMD, muster, health, "127.0.0.1:7002", --credentials=.]}
  - &node-controller
    image: muster.local/node-controller:${MUSTER_TAG:-latest}
    command:
      - --listen=0.0.0.0:7003
      - --credentials=.
      - *stores
      - --ca-dir=/ca
      - --join-listen=0.0.0.0:6444
      - --advertise-store=${MUSTER_SUBNET:-10.213.1}.21:7001,${MUSTER_SUBNET:-10.213.1}.22:7001,${MUSTER_SUBNET:-10.213.1}.23:7001
      - --advertise-renewal=${MUSTER_SUBNET:-10.213.1}.21:7003,${MUSTER_SUBNET:-10.213.1}.22:7003,${MUSTER_SUBNET:-10.213.1}.23:7003
    volumes: ["node-controller-pki:/pki", "ca:/ca"]
  - &replication-controller
    image: muster.local/replication-controller:${MUSTER_TAG:-latest}
    command: ["--listen=0.0.0.0:7004", --credentials=., *renewal, *stores]
    volumes: ["replication-controller-pki:/pki"]
  - &controllers
    image: muster.local/controllers:${MUSTER_TAG:-latest}
    command:
      - --listen=0.0.0.0:7005
      - --credentials=.
      - *renewal
      - *stores
      - --advertise-api=${MUSTER_SUBNET:-10.213.1}.21:6443,${MUSTER_SUBNET:-10.213.1}.22:6443,${MUSTER_SUBNET:-10.213.1}.23:6443
    volumes: ["controllers-pki:/pki"]
  - &scheduler
    image: muster.local/scheduler:${MUSTER_TAG:-latest}
    command: ["--listen=0.0.0.0:7006", --credentials=., *renewal, *stores]
    volumes: ["scheduler-pki:/pki"]
  # As in docker-compose.yml, which gives the reasons.
  - &node
    <<: *common
    image: muster.local/node:${MUSTER_TAG:-latest}
    cap_add: [DAC_READ_SEARCH, NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
    security_opt: [apparmor=unconfined, seccomp=unconfined]
    cgroup: private
    tmpfs: ["/run:exec,dev,suid"]
    command: ["machine-1,machine-2,machine-3", --token-file=/join/token, --data-dir=/var/lib/muster, --image-dir=/images]
    depends_on: [node-controller-1, node-controller-2, node-controller-3]
    healthcheck: {<<: *health, test: [CMD, muster, health, "127.0.0.1:10250", --credentials=/var/lib/muster/pki/kubelet]}

# The first user of each image builds it.
services:
  bootstrap:
    <<: *confined
    image: muster.local/bootstrap:${MUSTER_TAG:-latest}
    build: {context: .., target: bootstrap}
    restart: "no"
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    command:
      - --pki-dir=/pki
      - --machines=machine-1,machine-2,machine-3
      - --client-dir=/checkout/.muster/replicated
      - --owner-of=/checkout/replicated.yml
      - --server=https://127.0.0.1:${MUSTER_API_1_PORT:-7451}
      - --server=https://127.0.0.1:${MUSTER_API_2_PORT:-7452}
      - --server=https://127.0.0.1:${MUSTER_API_3_PORT:-7453}
    volumes:
      - ./replicated.yml:/checkout/replicated.yml:ro
      - ../.muster:/checkout/.muster
      - ca:/pki/ca
      - join-token:/pki/join
      - store-pki:/pki/store
      - gateway-pki:/pki/gateway
      - node-controller-pki:/pki/node-controller
      - replication-controller-pki:/pki/replication-controller
      - controllers-pki:/pki/controllers
      - scheduler-pki:/pki/scheduler

  machine-1:
    <<: *machine
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.21"}
      etcd: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.221"}
    ports: ["127.0.0.1:${MUSTER_API_1_PORT:-7451}:6443"]
  etcd-1:
    <<: [*etcd, *on-1]
    build: {context: .., target: etcd}
    command:
      - --name=1
      - *peers
      - --listen-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.221:2380
      - --initial-advertise-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.221:2380
      - --listen-client-urls=http://${MUSTER_SUBNET:-10.213.1}.221:2379,http://127.0.0.1:2379
      - --advertise-client-urls=http://${MUSTER_SUBNET:-10.213.1}.221:2379
    volumes: ["etcd-1:/data"]
  store-1:
    <<: [*store, *on-1]
    build: {context: .., target: store}
    command: ["--listen=${MUSTER_SUBNET:-10.213.1}.21:7001", --credentials=., *renewal, *members, *key]
  gateway-1: {<<: [*gateway, *on-1], build: {context: .., target: gateway}}
  node-controller-1: {<<: [*node-controller, *on-1], build: {context: .., target: node-controller}}
  replication-controller-1: {<<: [*replication-controller, *on-1], build: {context: .., target: replication-controller}}
  controllers-1: {<<: [*controllers, *on-1], build: {context: .., target: controllers}}
  scheduler-1: {<<: [*scheduler, *on-1], build: {context: .., target: scheduler}}

  machine-2:
    <<: *machine
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.22"}
      etcd: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.222"}
    ports: ["127.0.0.1:${MUSTER_API_2_PORT:-7452}:6443"]
  etcd-2:
    <<: [*etcd, *on-2]
    command:
      - --name=2
      - *peers
      - --listen-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.222:2380
      - --initial-advertise-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.222:2380
      - --listen-client-urls=http://${MUSTER_SUBNET:-10.213.1}.222:2379,http://127.0.0.1:2379
      - --advertise-client-urls=http://${MUSTER_SUBNET:-10.213.1}.222:2379
    volumes: ["etcd-2:/data"]
  store-2:
    <<: [*store, *on-2]
    command: ["--listen=${MUSTER_SUBNET:-10.213.1}.22:7001", --credentials=., *renewal, *members, *key]
  gateway-2: {<<: [*gateway, *on-2]}
  node-controller-2: {<<: [*node-controller, *on-2]}
  replication-controller-2: {<<: [*replication-controller, *on-2]}
  controllers-2: {<<: [*controllers, *on-2]}
  scheduler-2: {<<: [*scheduler, *on-2]}

  machine-3:
    <<: *machine
    networks:
      cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.23"}
      etcd: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.223"}
    ports: ["127.0.0.1:${MUSTER_API_3_PORT:-7453}:6443"]
  etcd-3:
    <<: [*etcd, *on-3]
    command:
      - --name=3
      - *peers
      - --listen-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.223:2380
      - --initial-advertise-peer-urls=http://${MUSTER_SUBNET:-10.213.1}.223:2380
      - --listen-client-urls=http://${MUSTER_SUBNET:-10.213.1}.223:2379,http://127.0.0.1:2379
      - --advertise-client-urls=http://${MUSTER_SUBNET:-10.213.1}.223:2379
    volumes: ["etcd-3:/data"]
  store-3:
    <<: [*store, *on-3]
    command: ["--listen=${MUSTER_SUBNET:-10.213.1}.23:7001", --credentials=., *renewal, *members, *key]
  gateway-3: {<<: [*gateway, *on-3]}
  node-controller-3: {<<: [*node-controller, *on-3]}
  replication-controller-3: {<<: [*replication-controller, *on-3]}
  controllers-3: {<<: [*controllers, *on-3]}
  scheduler-3: {<<: [*scheduler, *on-3]}

  node-1:
    <<: *node
    build: {context: .., target: node}
    hostname: node-1
    networks: {cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.11"}}
    volumes: ["node-1:/var/lib/muster", "join-token:/join:ro", "../.muster/replicated/images:/images:ro"]
  node-2:
    <<: *node
    hostname: node-2
    networks: {cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.12"}}
    volumes: ["node-2:/var/lib/muster", "join-token:/join:ro", "../.muster/replicated/images:/images:ro"]
  node-3:
    <<: *node
    hostname: node-3
    networks: {cluster: {ipv4_address: "${MUSTER_SUBNET:-10.213.1}.13"}}
    volumes: ["node-3:/var/lib/muster", "join-token:/join:ro", "../.muster/replicated/images:/images:ro"]

networks:
  cluster:
    ipam: {config: [{subnet: "${MUSTER_SUBNET:-10.213.1}.0/25"}]}
  etcd:
    internal: true
    ipam: {config: [{subnet: "${MUSTER_SUBNET:-10.213.1}.128/25"}]}

volumes:
  ca:
  join-token:
  etcd-1:
  etcd-2:
  etcd-3:
  store-pki:
  gateway-pki:
  node-controller-pki:
  replication-controller-pki:
  controllers-pki:
  scheduler-pki:
  node-1:
  node-2:
  node-3:
