# yaml-language-server: $schema=../.schemas/pipeline.json
#
# Prints the orders of a file, largest first, and a reminder for each unpaid one two seconds later.

sources:
  orders:
    file:
      path: pipelines/orders.jsonl
      # follow: true # keeps running: add lines, edit this file, and open http://localhost:4870

stages:
  - filter: body.status != "draft"
  - script: body.total = pricing::total(body.items) # a function of plugins/pricing.rhai
  - priority:
      by: body.total

sinks:
  screen:
    stdout: {}

  reminders:
    when: body.status == "unpaid"
    stages:
      - delay:
          for: ${REMIND_AFTER:-2s}
      - script: |
          body = #{ remind: body.id, owes: body.total };
    stdout: {}
