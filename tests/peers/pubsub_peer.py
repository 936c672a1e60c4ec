"""The other end of the Pub/Sub tests: one JSON request a line in, one JSON reply a line out."""

import json
import os
import sys

from google.pubsub_v1 import PublisherClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport
from grpc import insecure_channel

# Given a channel, the clients look for no credentials.
channel = insecure_channel(os.environ["PUBSUB_EMULATOR_HOST"], [("grpc.enable_http_proxy", 0)])
publisher = PublisherClient(transport=PublisherGrpcTransport(channel=channel))
subscriber = SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))


def topic(name):
    return f"projects/test/topics/{name}"


def subscription(name):
    return f"projects/test/subscriptions/{name}"


def create(name, ordered=False):
    """A topic, and a subscription of the same name."""
    publisher.create_topic(name=topic(name))
    subscriber.create_subscription(
        {"name": subscription(name), "topic": topic(name), "enable_message_ordering": ordered}
    )


def publish(name, messages):
    for message in messages:
        publisher.publish(topic=topic(name), messages=[{**message, "data": message["data"].encode()}])


def take(name, acknowledge):
    """Pulls some of what is there now."""
    request = {"subscription": subscription(name), "max_messages": 1000, "return_immediately": True}
    received = subscriber.pull(request).received_messages
    if received and acknowledge:
        subscriber.acknowledge(subscription=subscription(name), ack_ids=[each.ack_id for each in received])
    return [
        {"data": message.data.decode(), "attributes": dict(message.attributes), "ordering_key": message.ordering_key}
        for message in (each.message for each in received)
    ]


def main():
    actions = {action.__name__: action for action in (create, publish, take)}
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(actions[request.pop("do")](**request)), flush=True)


if __name__ == "__main__":
    main()
