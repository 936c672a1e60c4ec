# Each booking is released at its own time, whenever it was made.

sources:
  made:
    http:
      listen: ${ORDERS_LISTEN:-127.0.0.1:8710}
      path: /bookings

stages:
  - name: until-due
    delay:
      until: body.release_at
      # A changed booking replaces the one that is held.
      key: body.booking_id
      at_most: ${BOOKING_HOLD:-30d}

sinks:
  release:
    http:
      url: ${SHOP_URL:-http://localhost:8080}/bookings/{{ body.booking_id }}/release
