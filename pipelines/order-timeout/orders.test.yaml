tests:
  - name: an unpaid order is cancelled after 30 minutes
    steps:
      - send: { to: placed, body: { order_id: 1 } }
      - advance: 29m 59s 999ms
      - expect: { cancel: [] }
      - advance: 1ms
      - expect:
          cancel: [{ url: "http://localhost:8080/orders/1/cancel", body: { order_id: 1 } }]
          ship: []

  - name: a paid order is shipped at once, and a repeated payment changes nothing
    steps:
      - send: { to: placed, body: { order_id: 1 } }
      - advance: 5m
      - send: &payment { to: payments/received, body: { order_id: 1, payment_id: p-1 } }
      - expect:
          ship: [{ body: { order: { order_id: 1 }, payment: { order_id: 1, payment_id: p-1 } } }]
      - advance: 2d
      - send: *payment
      - advance: 1h
      - expect: { ship: [], cancel: [], dead_letter: [], discarded: [{ reason: duplicate }] }

  - name: a payment may come before its order
    steps:
      - send: *payment
      - advance: 9m
      - send: { to: placed, body: { order_id: 1 } }
      - expect: { ship: [{ url_has: /orders/1/ship }] }

  - name: a payment that is too late is a dead letter to refund
    steps:
      - send: { to: placed, body: { order_id: 1 } }
      - advance: 31m
      - send: *payment
      - advance: 10m
      - expect: { ship: [], cancel: [{}], dead_letter: [{ reason: unclaimed, body_has: { payment_id: p-1 } }] }
