env:
  WEBHOOKS_SECRET: change-me

x-events: # signed as in the README
  - &acme
    to: events
    raw: '{"tenant":"acme"}'
    headers: { x-signature: sha256=603830220adaea9e3a22f8e09eeb48bcffe0bde2a938b8ea00fce8dde1d85441 }
  - &globex
    to: events
    raw: '{"tenant":"globex"}'
    headers: { x-signature: sha256=21e34c940bb6b4619912cf5e3c5a2c961dcf3fa045b87db5892655adecd6efa6 }

tests:
  - name: an event goes to its tenant, signed with that tenant's secret
    steps:
      - send: *acme
      - expect:
          tenants:
            - url: http://localhost:8701/hook
              headers: { x-signature: sha256=4c06cca1ed7f3bfe14ff54c267417ef63480f021f1912eb3348f705c8ddcff01 }

  - name: a wrong signature is refused
    steps:
      - send: { <<: *acme, raw: '{"tenant":"globex"}', status: 401 }
      - expect: { tenants: [] }

  - name: a tenant that is down holds up nobody, and gets its events when it is back
    steps:
      - fail: { to: tenants, matching: { key: acme } }
      - send: *acme
      - send: *globex
      - expect: { tenants: [{ key: globex }] }
      - advance: 1d
      - recover: tenants
      - advance: 1h
      - expect: { tenants: [{ key: acme }], dead_letter: [] }

  - name: an event is given up after three days
    steps:
      - fail: tenants
      - send: *acme
      - advance: 3d
      - expect: { dead_letter: [{ reason: expired }] }
