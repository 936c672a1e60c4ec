# Sends a text to each row of an uploaded sheet, and counts a row as delivered only on a good receipt.
# Each filter is a plugin. Edit, add or remove one while this runs.

sources:
  upload:
    http:
      listen: ${SMS_LISTEN:-127.0.0.1:8720}
      path: /send
      token: ${SMS_TOKEN}
      jobs: true
    # CSV or a workbook. A `timezone` column is optional.
    format: csv
    columns: [recipient, department]

stages:
  - name: recipient
    filter: { file: recipient.rhai }

  - name: find-member
    lookup:
      key: ctx.to
      into: member
      http:
        url: ${MEMBERS_URL:-http://localhost:8081/members}/{{ key }}
      cache: 10m
  - name: member
    filter:
      file: member.rhai
      vars:
        unknown: ${UNKNOWN_MEMBERS:-stop} # or: send

  # Before the quota, so that a row that is not sent is not charged.
  - name: hours
    filter:
      file: hours.rhai
      vars:
        from: ${SEND_FROM_HOUR:-8}
        until: ${SEND_UNTIL_HOUR:-21}
        timezone: ${SEND_TIMEZONE:-UTC}

  - name: find-department
    lookup:
      key: ctx.department_name
      into: department
      file: ${DEPARTMENTS:-pipelines/bulk-sms/departments.csv}
      column: department
  - name: department
    filter: { file: department.rhai }
  - quota:
      key: ctx.department_name
      limit: "{{ ctx.department.segments_a_day }}"
      cost: ctx.cost
      per: day
      timezone: ${SEND_TIMEZONE:-UTC}

sinks:
  sms:
    when: ctx.channel == "sms"
    stages:
      - throttle:
          rate: ${SMS_RATE:-100/s}
      - name: gateway
        call:
          into: reply
          http:
            url: ${SMS_GATEWAY_URL:-http://localhost:8082/messages}
            # The reference lets the gateway drop a request that a crash has made us repeat.
            body: "#{ msisdn: ctx.to, message: meta.params.text, reference: meta.id }"
        concurrency: 32
      - name: receipt
        wait:
          key: ctx.reply.message_id
          timeout: ${RECEIPT_TIMEOUT:-24h}
      - &good-receipt
        name: outcome
        script: { file: receipt.rhai }
    file: &sent-log
      path: ${SENT_LOG:-sent}/{{ meta.job }}.jsonl

  email:
    when: ctx.channel == "email"
    stages:
      - throttle:
          rate: ${EMAIL_RATE:-50/s}
      - name: gateway
        call:
          into: reply
          http:
            url: ${EMAIL_GATEWAY_URL:-http://localhost:8083/mail}
            headers:
              idempotency-key: "{{ meta.id }}"
            body: |
              #{ to: [ctx.to], subject: meta.params.subject ?? "A message", content: #{ text: meta.params.text } }
      - name: receipt
        wait:
          key: ctx.reply.id
          timeout: ${RECEIPT_TIMEOUT:-24h}
      - *good-receipt
    file: *sent-log
