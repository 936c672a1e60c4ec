# The servers that the shipped pipelines expect, on this machine's loopback and their usual ports. For trying
# things out: they keep nothing, and have no passwords worth the name.
#
#   docker compose --file deploy/compose.yaml up kafka rabbitmq

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]

  rabbitmq:
    image: rabbitmq:4.2
    ports: ["127.0.0.1:5672:5672"]

  pulsar:
    image: apachepulsar/pulsar:5.0.1
    command: bin/pulsar standalone --no-functions-worker --no-stream-storage --advertised-address localhost
    ports: ["127.0.0.1:6650:6650"]

  # PUBSUB_EMULATOR_HOST=localhost:8085
  pubsub:
    image: google/cloud-sdk:emulators
    command: gcloud beta emulators pubsub start --host-port 0.0.0.0:8085
    ports: ["127.0.0.1:8085:8085"]

  # HUMPYARD_STORE=postgres://humpyard:humpyard@localhost/humpyard
  postgres:
    image: postgres:18
    environment: { POSTGRES_USER: humpyard, POSTGRES_PASSWORD: humpyard }
    ports: ["127.0.0.1:5432:5432"]
