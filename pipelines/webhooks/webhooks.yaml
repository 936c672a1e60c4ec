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
  - script:
      source: |
        let tenant = vars.tenants[body.tenant ?? ""] ?? throw "unknown tenant";
        key = body.tenant;
        ctx.url = tenant.url;
        ctx.signature = "sha256=" + hmac_sha256(tenant.secret, raw);
      vars:
        tenants:
          acme:
            url: ${ACME_URL:-http://localhost:8701/hook}
            secret: "${ACME_SECRET}"
          globex:
            url: ${GLOBEX_URL:-http://localhost:8702/hook}
            secret: "${GLOBEX_SECRET}"

sinks:
  tenants:
    http:
      url: "{{ ctx.url }}"
      timeout: 10s
      headers:
        x-event-id: "{{ meta.id }}"
        x-signature: "{{ ctx.signature }}"
    concurrency: 64
    retry:
      levels: [1s, 10s, 1m, 10m, 1h]
      max_age: 3d
    breaker:
      key: key
