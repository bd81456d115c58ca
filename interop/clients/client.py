"""Exchanges messages with the Rust consumer in tests/language_clients.rs.

Usage: client.py PORT
"""

import sys
from contextlib import closing

from proton import Delivery, Message, int32
from proton.reactor import Selector
from proton.utils import BlockingConnection

TIMEOUT_SECONDS = 60
TEXT = "größe 消息 🦀"
PROPERTIES = {"bool": True, "int": int32(-7), "long": 2**40, "double": -0.125, "string": TEXT}
# The binary body is larger than a frame.
BYTES = bytes(index % 251 for index in range(300_000))
BODIES: list[str | bytes | dict[str, object]] = [TEXT, BYTES, PROPERTIES]


def assert_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"expected {expected!r:.200}, got {actual!r:.200}")


def exchange_samples(connection: BlockingConnection) -> None:
    """Sends each body as a request, and expects the same body in the reply."""
    sender = connection.create_sender("requests")
    receiver = connection.create_receiver(None, dynamic=True)
    for index, body in enumerate(BODIES):
        request = Message(
            body=body,
            inferred=isinstance(body, bytes),
            durable=True,
            priority=7,
            subject="sample",
            correlation_id=f"request-{index}",
            reply_to=receiver.link.remote_source.address,
            properties=PROPERTIES | {"JMS_BEA_UnitOfOrder": "customer-7"},
        )
        sender.send(request)

        reply = receiver.receive()
        assert_equal(reply.body, body)
        assert_equal(reply.correlation_id, request.correlation_id)
        assert reply.properties is not None
        assert_equal({name: reply.properties[name] for name in PROPERTIES}, PROPERTIES)
        receiver.accept()


def retry_selected_task(connection: BlockingConnection) -> None:
    """Fails the first delivery of the selected task, and accepts the second."""
    receiver = connection.create_receiver("tasks", options=Selector("region = 'eu'"))
    task = receiver.receive()
    assert_equal((task.body, task.delivery_count), ("selected", 0))
    assert receiver.fetcher is not None
    receiver.fetcher.unsettled[0].local.failed = True
    receiver.settle(Delivery.MODIFIED)

    task = receiver.receive()
    assert_equal((task.body, task.delivery_count), ("selected", 1))
    receiver.accept()


def main() -> None:
    url = f"amqp://shop:secret@127.0.0.1:{int(sys.argv[1])}"
    with closing(BlockingConnection(url, timeout=TIMEOUT_SECONDS)) as connection:
        exchange_samples(connection)
        retry_selected_task(connection)


if __name__ == "__main__":
    main()
