package nookmq.bench;

import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;

/**
 * Creates messages whose text has a sequence number, which the receiver uses to check the order.
 */
final class MessageSequence {
    static final int BODY_BYTES = 100;

    private static final int DIGIT_COUNT = 8;
    private static final long TIMEOUT_MILLIS = 60_000;

    private final Session session;
    private final byte[] text;

    MessageSequence(Session session, int length) {
        this.session = session;
        text = new byte[length];
        Arrays.fill(text, (byte) 'x');
    }

    MessageSequence(Session session) {
        this(session, BODY_BYTES);
    }

    /** Creates a message with text and one string property. */
    TextMessage createMessage(long number) throws JMSException {
        TextMessage message = createTextMessage(number);
        message.setStringProperty("colour", "blue");
        return message;
    }

    TextMessage createTextMessage(long number) throws JMSException {
        for (int digit = 0; digit < DIGIT_COUNT; digit++) {
            text[digit] = (byte) (0x40 | number >> 6 * digit & 0x3f);
        }
        return session.createTextMessage(new String(text, StandardCharsets.ISO_8859_1));
    }

    static long parseNumber(Message message) throws JMSException {
        String body = ((TextMessage) message).getText();
        long number = 0;
        for (int digit = 0; digit < DIGIT_COUNT; digit++) {
            number |= (long) (body.charAt(digit) & 0x3f) << 6 * digit;
        }
        return number;
    }

    static long receiveNumber(MessageConsumer consumer) throws JMSException {
        Message message = consumer.receive(TIMEOUT_MILLIS);
        check(message != null, "receive timed out");
        return parseNumber(message);
    }

    static void expectNumber(MessageConsumer consumer, long number) throws JMSException {
        long actual = receiveNumber(consumer);
        if (actual != number) {
            throw new IllegalStateException("expected message " + number + ", got " + actual);
        }
    }

    static void check(boolean condition, String errorMessage) {
        if (!condition) {
            throw new IllegalStateException(errorMessage);
        }
    }
}
