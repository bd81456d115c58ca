// Exchanges messages with the Rust consumer in tests/language_clients.rs.
// Usage: node client.js PORT

import assert from "node:assert/strict";
import { once } from "node:events";

import rhea from "rhea";

/** @import { Connection, EventContext, Receiver } from "rhea" */

const TIMEOUT_MILLIS = 60_000;
const TEXT = "größe 消息 🦀";
const PROPERTIES = { bool: true, int: -7, long: 2 ** 40, double: -0.125, string: TEXT };
// Without a wrapper, rhea selects the AMQP type of a number by its value.
const TYPED_PROPERTIES = {
  ...PROPERTIES,
  int: rhea.types.wrap_int(PROPERTIES.int),
  long: rhea.types.wrap_long(PROPERTIES.long),
};
// The binary body is larger than a frame.
const BYTES = Buffer.from(Array.from({ length: 300_000 }, (_, index) => index % 251));
const SAMPLES = [
  { body: TEXT, expected: TEXT },
  { body: rhea.message.data_section(BYTES), expected: rhea.message.data_section(BYTES) },
  { body: TYPED_PROPERTIES, expected: PROPERTIES },
];

/**
 * @param {import("node:events").EventEmitter} emitter
 * @param {string} name
 * @returns {Promise<EventContext>}
 */
async function waitForEvent(emitter, name) {
  const [context] = await once(emitter, name, { signal: AbortSignal.timeout(TIMEOUT_MILLIS) });
  return context;
}

/**
 * Grants one credit, so that no message arrives while the receiver has no listener.
 * @param {Receiver} receiver
 */
async function receiveMessage(receiver) {
  receiver.add_credit(1);
  const { message, delivery } = await waitForEvent(receiver, "message");
  assert(message && delivery);
  return { message, delivery };
}

/**
 * @param {Connection} connection
 * @param {import("rhea").Source} source
 */
async function openReceiver(connection, source) {
  const receiver = connection.open_receiver({ source, credit_window: 0, autoaccept: false });
  await waitForEvent(receiver, "receiver_open");
  return receiver;
}

/**
 * Sends each sample as a request, and expects the same body in the reply.
 * @param {Connection} connection
 */
async function exchangeSamples(connection) {
  const sender = connection.open_sender("requests");
  await waitForEvent(sender, "sendable");
  // @ts-expect-error The declaration requires an address, which a dynamic source must not have.
  const receiver = await openReceiver(connection, { dynamic: true });
  for (const [index, { body, expected }] of SAMPLES.entries()) {
    const request = {
      body,
      durable: true,
      priority: 7,
      subject: "sample",
      correlation_id: `request-${index}`,
      reply_to: receiver.source.address,
      application_properties: { ...TYPED_PROPERTIES, JMS_BEA_UnitOfOrder: "customer-7" },
    };
    sender.send(request);
    await waitForEvent(sender, "accepted");

    const { message: reply, delivery } = await receiveMessage(receiver);
    assert.deepEqual(reply.body, expected);
    assert.equal(reply.correlation_id, request.correlation_id);
    assert.partialDeepStrictEqual(reply.application_properties, PROPERTIES);
    delivery.accept();
  }
}

/**
 * Fails the first delivery of the selected task, and accepts the second.
 * @param {Connection} connection
 */
async function retrySelectedTask(connection) {
  const filter = rhea.filter.selector("region = 'eu'");
  const receiver = await openReceiver(connection, { address: "tasks", filter });
  const first = await receiveMessage(receiver);
  assert.deepEqual([first.message.body, first.message.delivery_count ?? 0], ["selected", 0]);
  first.delivery.modified({ delivery_failed: true });

  const second = await receiveMessage(receiver);
  assert.deepEqual([second.message.body, second.message.delivery_count], ["selected", 1]);
  second.delivery.accept();
}

const connection = rhea.connect({
  host: "127.0.0.1",
  port: Number(process.argv[2]),
  username: "shop",
  password: "secret",
  reconnect: false,
});
await exchangeSamples(connection);
await retrySelectedTask(connection);
connection.close();
await waitForEvent(connection, "connection_close");
