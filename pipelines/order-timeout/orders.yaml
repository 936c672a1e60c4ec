# An order waits for its payment. Paid in time, it is shipped; otherwise it is cancelled.

sources:
  placed:
    http:
      listen: ${ORDERS_LISTEN:-127.0.0.1:8710}
      path: /orders

stages:
  - dedupe: { key: body.order_id, within: 7d }
  - name: payment
    wait:
      key: body.order_id
      timeout: ${PAYMENT_TIMEOUT:-30m}

sinks:
  ship:
    when: meta.signal != ()
    http:
      url: ${SHOP_URL:-http://localhost:8080}/orders/{{ body.order_id }}/ship
      body: "#{ order: body, payment: meta.signal }"
  cancel:
    when: otherwise
    http:
      url: ${SHOP_URL:-http://localhost:8080}/orders/{{ body.order_id }}/cancel
