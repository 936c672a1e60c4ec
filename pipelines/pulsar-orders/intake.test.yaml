tests:
  - name: an event is keyed by its order, and a new order also gets a reminder
    steps:
      - send: { to: events, body: { order_id: A-17, type: placed } }
      - send: { to: events, body: { order_id: A-17, type: paid } }
      - expect:
          orders: [{ key: A-17, headers: { tags: placed } }, { key: A-17, headers: { tags: paid } }]
          reminders: [{ deliver_after: 15m }]

  - name: a reminder that is due goes to the shop
    steps:
      - send: { to: remind/due, body: { order_id: A-17 } }
      - expect: { remind/shop: [{ url: "http://localhost:8080/orders/A-17/remind" }] }
