tests:
  - name: the backlog leaves most urgent first, each task with its priority
    steps:
      - pause: queue
      - send: { to: tasks, body: { id: 1 } }
      - send: { to: tasks, body: { id: 2, priority: 90 } }
      - send: { to: tasks, body: { id: 3, priority: 5 } }
      - status: { priority: { held: 3 } }
      - resume: queue
      - expect:
          queue:
            - { body_has: { id: 2 }, priority: 90, exchange: tasks, routing_key: task }
            - { body_has: { id: 3 }, priority: 5 }
            - { body_has: { id: 1 }, priority: 0 }

  - name: errors are replayed only when asked for
    steps:
      - send: { to: replay-errors/errors, body: { id: 1 } }
      - expect: { replay-errors/tasks: [] }
      - resume: replay-errors
      - expect: { replay-errors/tasks: [{ topic: tasks, body: { id: 1 } }] }
