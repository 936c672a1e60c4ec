start: 2030-01-31T12:00:00Z

tests:
  - name: each booking is released at its own time, and a changed one replaces the old
    steps:
      - send: { to: made, body: { booking_id: 1, release_at: "2030-01-31T17:00:00Z" } }
      - send: { to: made, body: { booking_id: 2, release_at: "2030-01-31T13:00:00Z" } }
      - send: { to: made, body: { booking_id: 1, release_at: "2030-01-31T14:00:00Z" } }
      - advance: 1d
      - expect:
          release:
            - { url_has: /bookings/2/, time: "2030-01-31T13:00:00.000Z" }
            - { url_has: /bookings/1/, time: "2030-01-31T14:00:00.000Z" }

  - name: no booking is held for more than 30 days
    steps:
      - send: { to: made, body: { booking_id: 1, release_at: "2031-01-01T00:00:00Z" } }
      - advance: 30d
      - expect: { release: [{}] }
