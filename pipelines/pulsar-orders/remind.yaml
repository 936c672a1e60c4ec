# Sends each reminder when the broker lets it go. Only shared subscriptions wait for that.

sources:
  due:
    pulsar:
      url: ${PULSAR_URL:-pulsar://localhost:6650}
      topics: ${REMINDERS_TOPIC:-public/default/order-reminders}
      subscription: remind
      type: shared

sinks:
  shop:
    http:
      url: ${SHOP_URL:-http://localhost:8080}/orders/{{ body.order_id }}/remind
