# Gives the first worker node the host's GPUs, and starts no second one. Linted, and NOT RUN.
#   docker compose -f compose.yaml -f compose.gpus.yaml up --build
services:
  worker:
    command: ray start --block --address head:6379 --object-store-memory 500000000
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
