# Publishes the events of orders. Those of one order share a key, and so a partition and an order.

sources:
  events:
    http:
      listen: ${ORDERS_LISTEN:-127.0.0.1:8730}
      path: /orders

stages:
  - script: |
      key = body.order_id;
      headers = #{ tags: body.type };

sinks:
  orders:
    pulsar:
      url: ${PULSAR_URL:-pulsar://localhost:6650}
      topic: ${ORDERS_TOPIC:-public/default/orders}
      compression: zstd
    batch: { count: 500, bytes: 1MiB }
  # The broker keeps these until their time.
  reminders:
    when: body.type == "placed"
    pulsar:
      url: ${PULSAR_URL:-pulsar://localhost:6650}
      topic: ${REMINDERS_TOPIC:-public/default/order-reminders}
      deliver_after: ${REMIND_AFTER:-15m}
