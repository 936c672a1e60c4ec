tests:
  - name: a task that keeps failing is tried five times, and then goes to the error topic
    steps:
      - fail: { to: jobs, status: 500 }
      - send: { to: queue, body: { id: 1 } }
      - advance: 1s
      - tried: { jobs: 2 }
      - advance: 13s # 2s and 4s more, and all but a second of the next 8s
      - tried: { jobs: 4 }
      - advance: 1s
      - expect: { dead_letter: [{ reason: failed, attempts: 5, error_has: HTTP 500 }] }
      - expect: { dispatch/dead_letter: [{ topic: tasks.errors, body: { id: 1, priority: 0 } }] }

  - name: an outage opens the breaker, and costs no attempt however long it is
    steps:
      - fail: jobs
      - send: { to: queue, body: { id: 1 } }
      - advance: 6h
      - status: { jobs: { state: down, retried: 0 } }
      - recover: jobs
      - advance: 61s
      - status: { jobs: { state: running } }
      - expect: { jobs: [{ body_has: { id: 1 } }], dead_letter: [] }
