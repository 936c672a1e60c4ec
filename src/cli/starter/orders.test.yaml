# yaml-language-server: $schema=../.schemas/test.json

env:
  REMIND_AFTER: 30m # on a virtual clock, this takes no time

tests:
  - name: an unpaid order gets a reminder after 30 minutes
    steps:
      - send: { to: orders, body: { id: 1, status: unpaid, items: [{ price: 20, count: 2 }] } }
      - expect: { screen: [{ body_has: { id: 1, total: 40 } }] }
      - advance: 29m
      - expect: { reminders: [] }
      - advance: 1m
      - expect: { reminders: [{ body: { remind: 1, owes: 40 } }] }

  - name: an order without items is a dead letter
    steps:
      - send: { to: orders, body: { id: 2, status: paid } }
      - expect: { screen: [], dead_letter: [{ reason: no items }] }
