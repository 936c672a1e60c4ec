# Run this from the project's root:  cargo run --release -- run pipelines/quickstart
# It keeps running. Save a change to this file, or add a line to tasks.jsonl, and watch.

sources:
  tasks:
    file:
      path: pipelines/quickstart/tasks.jsonl
      follow: true

stages:
  # A message that a script throws on becomes a dead letter, and the rest flow.
  - script: |
      if body.task == () { throw "no task given" }
      body.priority = body.priority ?? 0;

  # The most urgent task is printed first, wherever it is in the file.
  - priority:
      by: body.priority

sinks:
  now:
    when: body.after == ()
    stdout: {}

  later:
    when: otherwise
    stages:
      # Each waits its own time, on disk: the 2s reminder overtakes the 4s one.
      - delay:
          for: "{{ body.after }}"
    stdout: {}

dead_letter:
  stdout: {}
