# Tasks from Kafka to a RabbitMQ priority queue.

sources:
  tasks:
    kafka:
      brokers: ${KAFKA_BROKERS:-localhost:9092}
      topics: ${TASKS_TOPIC:-tasks}
      group: ${TASKS_GROUP:-task-dispatch}

stages:
  # Kafka is far faster than the workers. The backlog waits here, on disk and most urgent first,
  # so an urgent task does not sit behind it. When this is full, the rest stays in Kafka.
  - priority:
      by: body.priority ?? 0
      capacity: ${TASKS_BACKLOG:-2000000}

sinks:
  queue:
    rabbitmq:
      url: ${AMQP_URL:-amqp://localhost:5672}
      exchange: ${TASKS_EXCHANGE:-tasks}
      routing_key: task
      declare:
        exchange: { type: topic }
        queue:
          name: ${TASKS_QUEUE:-tasks}
          max_priority: 100
        binding: "#"
      max_depth:
        queue: ${TASKS_QUEUE:-tasks}
        messages: ${TASKS_QUEUE_DEPTH:-1000}

dead_letter:
  kafka:
    brokers: ${KAFKA_BROKERS:-localhost:9092}
    topic: ${ERRORS_TOPIC:-tasks.errors}
