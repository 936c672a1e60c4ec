# Takes an event, downloads its file and sends it downstream. Run as many as the work needs.

sources:
  events:
    pubsub:
      project: ${PUBSUB_PROJECT:-demo}
      subscription: ${FILES_SUBSCRIPTION:-file-workers}
      # No more than it can work on. The rest stays with Pub/Sub, for the other workers.
      max_messages: ${FILES_AT_ONCE:-4}
      declare:
        topic: ${FILES_TOPIC:-files}

stages:
  - dedupe: { key: body.id, within: 7d }
  - lookup:
      key: body.feed
      into: feed
      file: ${FEEDS:-pipelines/file-distribution/feeds.csv}
      column: feed
  # A feed's credentials go to that feed's server and folder only.
  - name: known-feed
    script: |
      if ctx.feed == () { throw "unknown feed" }
      if !body.url.starts_with(ctx.feed.url + "/") { throw "not of this feed" }
  - download:
      url: "{{ body.url }}"
      to: ${SPOOL:-spool}/{{ body.id }}
      ssh:
        key: ${FEED_KEYS:-keys}/{{ ctx.feed.key }}
        host_key: "{{ ctx.feed.host_key }}"
    concurrency: ${FILES_AT_ONCE:-4}

sinks:
  downstream:
    upload:
      url: ${DOWNSTREAM:-delivered}/{{ body.feed }}/{{ body.name }}
      remove: true
    concurrency: ${FILES_AT_ONCE:-4}
