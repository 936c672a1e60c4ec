x-paid: &paid { to: orders, key: A-17, headers: { tags: paid }, body: { order_id: A-17 } }

tests:
  - name: only paid and cancelled orders reach the warehouse
    steps:
      - send: { <<: *paid, headers: { tags: placed } }
      - send: *paid
      - expect:
          warehouse: [{ requests: [{ method: POST, url_has: /orders, body: { order_id: A-17 } }] }]
          discarded: [{ reason: filtered }]

  - name: the warehouse says when to ask again
    steps:
      - reply: { to: warehouse, status: 409, body: { retry_in: 5m }, times: 1 }
      - send: *paid
      - advance: 4m 59s
      - expect: { warehouse: [] }
      - advance: 1s
      - expect: { warehouse: [{ key: A-17 }] }

  - name: other failures wait longer each time, and end in the dead-letter topic
    steps:
      - fail: { to: warehouse, status: 500 }
      - send: *paid
      - advance: 31s
      - tried: { warehouse: 3 }
      - advance: 10m
      - expect: { fulfil/dead_letter: [{ topic: public/default/orders-DLQ, attempts: 4 }] }
