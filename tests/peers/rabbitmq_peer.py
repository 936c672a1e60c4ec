"""The other end of the RabbitMQ tests: one JSON request a line in, one JSON reply a line out."""

import json
import sys

import pika


def declare(channel, name, arguments=None):
    channel.queue_declare(name, durable=True, arguments=arguments)


def publish(channel, name, bodies, properties=None):
    channel.tx_select()
    for body in bodies:
        channel.basic_publish("", name, body, pika.BasicProperties(delivery_mode=2, **(properties or {})))
    channel.tx_commit()


def depth(channel, name):
    try:
        queue = channel.queue_declare(name, passive=True).method
    except pika.exceptions.ChannelClosedByBroker:
        return None
    return {"messages": queue.message_count, "consumers": queue.consumer_count}


def drain(channel, name):
    """Takes all that the queue holds now."""
    wanted = depth(channel, name)["messages"]
    messages = []
    deliveries = channel.consume(name, auto_ack=True)
    while len(messages) < wanted:
        _, properties, body = next(deliveries)
        present = {key: value for key, value in vars(properties).items() if value is not None}
        messages.append({"body": body.decode(), **present})
    return messages


def main():
    actions = {action.__name__: action for action in (declare, publish, depth, drain)}
    for line in sys.stdin:
        request = json.loads(line)
        # A connection for each request, since tests restart the broker.
        with pika.BlockingConnection(pika.URLParameters(sys.argv[1])) as connection:
            reply = actions[request.pop("do")](connection.channel(), **request)
        print(json.dumps(reply, default=str), flush=True)


if __name__ == "__main__":
    main()
