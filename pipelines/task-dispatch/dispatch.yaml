# Tasks from the priority queue to the job service, most urgent first.

sources:
  queue:
    rabbitmq:
      url: ${AMQP_URL:-amqp://localhost:5672}
      queue: ${TASKS_QUEUE:-tasks}
      prefetch: 50
      declare:
        queue: { max_priority: 100 }

stages:
  - script: body.priority = body.priority ?? 0

sinks:
  jobs:
    http:
      url: ${JOB_SERVICE_URL:-http://localhost:8080/jobs}
    concurrency: 20
    retry: { attempts: 5, backoff: 1s, max_backoff: 1m }
    # While the breaker is open, nothing more is taken from the queue.
    breaker: { failures: 5, cooldown: 5s }

dead_letter:
  kafka:
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: ${ERRORS_TOPIC:-tasks.errors}
