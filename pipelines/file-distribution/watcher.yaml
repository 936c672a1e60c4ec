# Publishes one event for each new file on an upstream server. Each feed is a source, named after its
# row in feeds.csv.

sources:
  acme:
    watch:
      url: ${ACME_URL:-sftp://humpyard@sftp.acme.example/outbox}
      pattern: ${ACME_PATTERN:-*.csv}
      every: ${WATCH_EVERY:-10s}
      ssh:
        key: ${ACME_KEY:-keys/acme}
        host_key: ${ACME_HOST_KEY}

stages:
  # The id is the same if this version of the file is ever announced again.
  - script: |
      body.id = meta.id;
      body.feed = meta.source;

sinks:
  events:
    pubsub:
      project: ${PUBSUB_PROJECT:-demo}
      topic: ${FILES_TOPIC:-files}
      declare:
        subscriptions: ["${FILES_SUBSCRIPTION:-file-workers}"]
