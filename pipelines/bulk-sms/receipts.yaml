# The gateways' receipts, which may come out of order, twice, or before the gateway's own reply.
# Each is put into one form, and wakes the row that waits for it.

sources:
  sms:
    http:
      listen: ${SMS_LISTEN:-127.0.0.1:8720}
      path: /receipts/sms
      token: ${RECEIPTS_TOKEN}
  email:
    http:
      listen: ${SMS_LISTEN:-127.0.0.1:8720}
      path: /receipts/email
      token: ${RECEIPTS_TOKEN}

stages:
  - script: |
      let status = if meta.source == "sms" { body.status } else { body.event };
      if status in ["ACCEPTD", "ENROUTE", "queued", "deferred"] { discard("not final") }
      body = #{ id: body.message_id ?? body.id, status: status, good: status in ["DELIVRD", "delivered"] };

sinks:
  sms:
    when: meta.source == "sms"
    signal: { to: send/sms/receipt, key: body.id }
  email:
    when: meta.source == "email"
    signal: { to: send/email/receipt, key: body.id }
