# A line every few seconds, so that there is always something to see an edit on.
# Change the text below and save: the next line has it.

sources:
  clock:
    schedule: { every: 5s }

stages:
  - script: body.says = "edit me in pipelines/quickstart/ticker.yaml"

sinks:
  screen:
    stdout: {}
