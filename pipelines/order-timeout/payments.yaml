# A payment wakes its order, even one that has not arrived yet. A payment that no order claims, because
# it came too late, is a dead letter to refund:  humpyard dead list --reason unclaimed

sources:
  received:
    http:
      listen: ${ORDERS_LISTEN:-127.0.0.1:8710}
      path: /payments

stages:
  # A provider may repeat a notification for days, long after the signal has been forgotten.
  - dedupe: { key: body.payment_id, within: 7d }

sinks:
  order:
    signal:
      to: orders/payment
      key: body.order_id
      keep: ${PAYMENT_KEEP:-10m}
