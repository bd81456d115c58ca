package nookmq.interop;

import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.TemporaryQueue;
import java.util.Locale;
import java.util.Objects;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * A Java JMS client for the Rust tests: {@code Peer URL send|check|request|reply QUEUE}, or {@code
 * Peer URL subscribe TOPIC NAME SELECTOR} to create a durable subscription. Exits with a failure
 * status if a message is missing or differs from the expected one.
 */
public final class Peer {
  private static final long TIMEOUT_MILLIS = 60_000;

  private Peer() {}

  /** Runs one command and exits. */
  static void main(String[] args) throws JMSException {
    try (Connection connection = new JmsConnectionFactory(args[0]).createConnection()) {
      connection.start();
      Session session = connection.createSession();
      Queue queue = session.createQueue(args[2]);
      switch (args[1]) {
        case "send" -> Samples.sendSamples(session, queue);
        case "check" -> Samples.checkSamples(session, queue);
        case "request" -> sendRequest(session, queue);
        case "reply" -> sendReply(session, queue);
        case "subscribe" ->
            session.createDurableConsumer(session.createTopic(args[2]), args[3], args[4], false);
        default -> throw new IllegalArgumentException("unknown command " + args[1]);
      }
    }
  }

  static Message receiveMessage(MessageConsumer consumer) throws JMSException {
    return Objects.requireNonNull(consumer.receive(TIMEOUT_MILLIS), "receive timed out");
  }

  private static void sendRequest(Session session, Queue queue) throws JMSException {
    TemporaryQueue replyQueue = session.createTemporaryQueue();
    MessageConsumer replies = session.createConsumer(replyQueue);
    Message request = session.createTextMessage("ping");
    request.setJMSReplyTo(replyQueue);
    session.createProducer(queue).send(request);
    Message reply = receiveMessage(replies);
    Samples.assertEqual("reply", "PING", reply.getBody(String.class));
    Samples.assertEqual("correlation id", request.getJMSMessageID(), reply.getJMSCorrelationID());
  }

  private static void sendReply(Session session, Queue queue) throws JMSException {
    Message request = receiveMessage(session.createConsumer(queue));
    boolean isTemporary = request.getJMSReplyTo() instanceof TemporaryQueue;
    Samples.assertEqual("temporary reply queue", true, isTemporary);
    String text = request.getBody(String.class).toUpperCase(Locale.ROOT);
    Message reply = session.createTextMessage(text);
    reply.setJMSCorrelationID(request.getJMSMessageID());
    session.createProducer(request.getJMSReplyTo()).send(reply);
  }
}
