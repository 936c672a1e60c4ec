# Hands paid and cancelled orders to the warehouse. Run several: each order stays with one of them.

sources:
  orders:
    pulsar:
      url: ${PULSAR_URL:-pulsar://localhost:6650}
      topics: ${ORDERS_TOPIC:-public/default/orders}
      subscription: fulfil
      type: key_shared

stages:
  - tags: paid || cancelled

sinks:
  warehouse:
    script:
      source: |
        let reply = http::post(vars.url, body);
        // The warehouse says when to ask again.
        if reply.status == 409 { retry_after(reply.body.retry_in) }
        if reply.status != 200 { throw `the warehouse answered ${reply.status}` }
      vars:
        url: ${WAREHOUSE_URL:-http://localhost:8080}/orders
    # Other failures wait longer each time. After the last, the event is a dead letter.
    retry:
      levels: ["${FIRST_RETRY:-1s}", "${SECOND_RETRY:-30s}", "${LAST_RETRY:-10m}"]

dead_letter:
  pulsar:
    url: ${PULSAR_URL:-pulsar://localhost:6650}
    topic: ${DEAD_TOPIC:-public/default/orders-DLQ}
