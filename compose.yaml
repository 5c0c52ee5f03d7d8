# The service, a Ray head and two worker nodes on one Docker host. Linted, and NOT RUN.
#   export GSBP_TOKEN=$(openssl rand -hex 24) RAY_AUTH_TOKEN=$(openssl rand -hex 24) DATA=/my/data
#   docker compose up --build
# On a host with GPUs, add compose.gpus.yaml.
name: gsbp

x-node: &node
  image: gsbp-ray
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 16gb  # the loaders pass batches through it; only what is in use takes memory
  environment: &environment
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long secret}
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_USAGE_STATS_REPORT_URL: ""
  volumes:
    - state:/home/gsbp/state
    - ${DATA:?set it to the folder that holds your data}:/data:ro

services:
  head:
    <<: *node
    build: .  # for all three
    command: >
      ray start --block --head --num-cpus 0 --num-gpus 0 --dashboard-host 0.0.0.0
      --object-store-memory 500000000

  worker:
    <<: *node
    command: >
      ray start --block --address head:6379 --num-cpus ${WORKER_CPUS:-2}
      --object-store-memory 500000000
    depends_on:
      head: {condition: service_healthy}
    deploy:
      replicas: 2

  service:
    <<: *node
    command: gsbp serve --ray-address http://head:8265 --data-root /data
    environment:
      <<: *environment
      GSBP_TOKEN: ${GSBP_TOKEN:?set it to a long secret}
    ports: ["8000:8000"]
    depends_on: [head]

volumes:
  state:
