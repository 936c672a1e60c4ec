# Takes signed events in, and delivers them to each tenant's endpoint, in order per tenant.
# A tenant that is down has its events parked on disk, and holds up nobody else.

sources:
  events:
    http:
      listen: ${WEBHOOKS_LISTEN:-127.0.0.1:8700}
      path: /events
      verify:
        source: secure_eq(headers["x-signature"], "sha256=" + hmac_sha256(vars.secret, raw))
        vars:
          secret: "${WEBHOOKS_SECRET}"

stages:
  # A row for each tenant. Edits to the file take effect as it runs.
  - lookup:
      key: body.tenant
      into: tenant
      file: ${WEBHOOKS_TENANTS:-pipelines/webhooks/tenants.csv}
      column: tenant
  - script: |
      if ctx.tenant == () { throw "unknown tenant" }
      key = body.tenant;

sinks:
  tenants:
    http:
      url: "{{ ctx.tenant.url }}"
      timeout: 10s
      headers:
        x-event-id: "{{ meta.id }}"
        x-signature: sha256={{ hmac_sha256(ctx.tenant.secret, raw) }}
    concurrency: 64
    retry:
      levels: [1s, 10s, 1m, 10m, 1h]
      max_age: 3d
    breaker:
      key: key
