env:
  ACME_HOST_KEY: SHA256:not-used-in-tests

x-event: &event
  to: events
  body: { id: e-1, feed: acme, name: a.csv, url: "sftp://humpyard@sftp.acme.example/outbox/a.csv" }

tests:
  - name: a new file is announced with an id and its feed
    steps:
      - send: { to: watcher/acme, meta: { id: e-1 }, body: { name: a.csv } }
      - expect: { watcher/events: [{ topic: files, body: { name: a.csv, id: e-1, feed: acme } }] }

  - name: a file is sent downstream once, although its event comes twice
    steps:
      - reply: { to: download, body: "a,b" }
      - send: *event
      - send: *event
      - expect:
          download: [{ url_has: /outbox/a.csv, to: spool/e-1 }]
          downstream: [{ url: delivered/acme/a.csv }]
          discarded: [{ reason: duplicate }]

  - name: a feed's key is never used for another server
    steps:
      - send: { to: events, body: { id: e-2, feed: acme, name: a.csv, url: "sftp://other.example/a.csv" } }
      - expect: { download: [], dead_letter: [{ reason: not of this feed }] }
