package nookmq.interop;

import jakarta.jms.BytesMessage;
import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import java.util.Collections;
import java.util.Enumeration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;

/** Every body, header and property type. tests/interop/java.rs has the same samples in Rust. */
final class Samples {
  private static final String TEXT = "größe 消息 🦀";
  private static final long TIME_TO_LIVE_MILLIS = 600_000;
  private static final long DELAY_MILLIS = 50;

  private Samples() {}

  private static Map<String, Object> createProperties() {
    Map<String, Object> values = new LinkedHashMap<>();
    values.put("bool", true);
    values.put("byte", Byte.MIN_VALUE);
    values.put("short", Short.MAX_VALUE);
    values.put("int", Integer.MIN_VALUE);
    values.put("long", Long.MAX_VALUE);
    values.put("float", 1.5f);
    values.put("double", -0.125);
    values.put("string", TEXT);
    return values;
  }

  /** Map and stream bodies support three more types than properties do. */
  private static Map<String, Object> createBodyValues() {
    Map<String, Object> values = createProperties();
    values.put("char", '消');
    values.put("bytes", new byte[] {0, -1});
    values.put("null", null);
    return values;
  }

  /** Exceeds both the frame size and the large-message threshold of Artemis. */
  private static byte[] createLargeBody() {
    byte[] bytes = new byte[3_000_000];
    for (int i = 0; i < bytes.length; i++) {
      bytes[i] = (byte) (i % 251);
    }
    return bytes;
  }

  static void sendSamples(Session session, Queue queue) throws JMSException {
    MessageProducer producer = session.createProducer(queue);
    producer.send(session.createMessage());
    producer.send(session.createTextMessage(TEXT));

    BytesMessage bytes = session.createBytesMessage();
    bytes.writeBytes(createLargeBody());
    producer.send(bytes);

    MapMessage map = session.createMapMessage();
    StreamMessage stream = session.createStreamMessage();
    for (var item : createBodyValues().entrySet()) {
      map.setObject(item.getKey(), item.getValue());
      stream.writeObject(item.getValue());
    }
    producer.send(map);
    producer.send(stream);

    Message message = session.createTextMessage("headers");
    for (var property : createProperties().entrySet()) {
      message.setObjectProperty(property.getKey(), property.getValue());
    }
    message.setJMSCorrelationID("order-17");
    message.setJMSType("invoice");
    message.setJMSReplyTo(session.createTopic("answers"));
    message.setStringProperty("JMSXGroupID", "customer-3");
    message.setIntProperty("JMSXGroupSeq", 2);
    producer.setDeliveryDelay(DELAY_MILLIS);
    producer.send(message, DeliveryMode.NON_PERSISTENT, 2, TIME_TO_LIVE_MILLIS);
  }

  static void checkSamples(Session session, Queue queue) throws JMSException {
    MessageConsumer consumer = session.createConsumer(queue);
    Message empty = Peer.receiveMessage(consumer);
    assertEqual("empty body", null, empty.getBody(Object.class));
    assertEqual("default mode", DeliveryMode.PERSISTENT, empty.getJMSDeliveryMode());
    assertEqual("default priority", 4, empty.getJMSPriority());
    assertEqual("default expiration", 0L, empty.getJMSExpiration());
    assertEqual("text", TEXT, ((TextMessage) Peer.receiveMessage(consumer)).getText());
    BytesMessage bytes = (BytesMessage) Peer.receiveMessage(consumer);
    assertEqual("bytes", createLargeBody(), bytes.getBody(byte[].class));

    MapMessage map = (MapMessage) Peer.receiveMessage(consumer);
    StreamMessage stream = (StreamMessage) Peer.receiveMessage(consumer);
    for (var item : createBodyValues().entrySet()) {
      assertEqual("map has " + item.getKey(), true, map.itemExists(item.getKey()));
      assertEqual("map " + item.getKey(), item.getValue(), map.getObject(item.getKey()));
      assertEqual("stream " + item.getKey(), item.getValue(), stream.readObject());
    }
    checkHeaders(session, queue, Peer.receiveMessage(consumer));
  }

  private static void checkHeaders(Session session, Queue queue, Message message)
      throws JMSException {
    for (var property : createProperties().entrySet()) {
      String name = property.getKey();
      assertEqual(name, property.getValue(), message.getObjectProperty(name));
    }
    assertEqual("destination", queue, message.getJMSDestination());
    assertEqual("mode", DeliveryMode.NON_PERSISTENT, message.getJMSDeliveryMode());
    assertEqual("priority", 2, message.getJMSPriority());
    assertEqual("id", true, message.getJMSMessageID().matches("ID:(?!AMQP_).+"));
    long sent = message.getJMSTimestamp();
    long ageMillis = Math.abs(System.currentTimeMillis() - sent);
    assertEqual("timestamp", true, ageMillis < TIME_TO_LIVE_MILLIS);
    assertEqual("expiration", sent + TIME_TO_LIVE_MILLIS, message.getJMSExpiration());
    assertEqual("delivery time", sent + DELAY_MILLIS, message.getJMSDeliveryTime());
    assertEqual("correlation id", "order-17", message.getJMSCorrelationID());
    assertEqual("type", "invoice", message.getJMSType());
    assertEqual("reply to", session.createTopic("answers"), message.getJMSReplyTo());
    assertEqual("redelivered", false, message.getJMSRedelivered());
    assertEqual("delivery count", 1, message.getIntProperty("JMSXDeliveryCount"));
    assertEqual("group", "customer-3", message.getStringProperty("JMSXGroupID"));
    assertEqual("group sequence", 2, message.getIntProperty("JMSXGroupSeq"));
    for (Object name : Collections.list((Enumeration<?>) message.getPropertyNames())) {
      boolean isKnown = createProperties().containsKey(name) || name.toString().startsWith("JMS");
      assertEqual("unexpected property " + name, true, isKnown);
    }
  }

  static void assertEqual(String label, Object expected, Object actual) {
    if (!Objects.deepEquals(expected, actual)) {
      throw new AssertionError(label + ": expected " + expected + ", got " + actual);
    }
  }
}
