env:
  SMS_TOKEN: test
  RECEIPTS_TOKEN: test

x-replies:
  - &member { to: find-member, body: { active: true } }
  - &accepted { to: sms/gateway, body: { message_id: m-1 } }
x-one-row: &one-row
  to: upload
  params: { text: Your order has shipped }
  body: |
    recipient,department
    +86 138 0013 8000,Sales

tests:
  - name: a row is delivered only once its good receipt has come
    steps:
      - reply: *member
      - reply: *accepted
      - send: *one-row
      - expect: { sms/gateway: [{ body_has: { msisdn: "+8613800138000", message: Your order has shipped } }] }
      - send: { to: receipts/sms, body: { message_id: m-1, status: ENROUTE } }
      - job: { state: running, pending: 1 }
      - send: { to: receipts/sms, body: { message_id: m-1, status: DELIVRD } }
      - job: { state: done, delivered: 1 }

  - name: a row with no receipt in a day is a dead letter
    steps:
      - reply: *member
      - reply: *accepted
      - send: *one-row
      - advance: 24h
      - job: { state: done, dead: 1, reasons: { no receipt: 1 } }

  - name: each row that is not sent says why
    steps:
      - reply: *member
      - reply: { to: find-member, status: 404, matching: { url_has: stranger } }
      - send:
          <<: *one-row
          body: |
            recipient,department,timezone
            not a number,sales,
            stranger@example.org,sales,
            +8613800138000,nowhere,
            +8613800138001,sales,Pacific/Auckland
      - job:
          state: done
          reasons: { bad recipient: 1, not a member: 1, unknown department: 1, outside allowed hours: 1 }
