# Sends the error topic back to the start, once the cause has been fixed:
#
#   humpyard resume replay-errors
#   humpyard pause replay-errors
#
# A task that dies for the ninth time stays in the store instead, so this cannot loop for ever.

sources:
  errors:
    paused: true
    kafka:
      brokers: ${KAFKA_BROKERS:-localhost:9092}
      topics: ${ERRORS_TOPIC:-tasks.errors}
      group: ${TASKS_GROUP:-task-dispatch}-replay

sinks:
  tasks:
    kafka:
      brokers: ${KAFKA_BROKERS:-localhost:9092}
      topic: ${TASKS_TOPIC:-tasks}
