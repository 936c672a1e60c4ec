tests:
  - name: the most urgent task goes first, and each reminder at its own time
    steps:
      - send: { to: tasks, file: pipelines/quickstart/tasks.jsonl }
      - expect:
          now:
            - body_has: { task: page the on-call engineer }
            - body_has: { task: resize the images }
            - body_has: { task: send the newsletter }
          dead_letter: [{ reason: no task given }]
      - advance: 2s
      - expect: { later: [{ body_has: { task: first reminder } }] }
      - advance: 2s
      - expect: { later: [{ body_has: { task: second reminder } }] }

  - name: the ticker ticks every five seconds
    steps:
      - advance: 12s
      - expect: { ticker/screen: [{}, {}] }
