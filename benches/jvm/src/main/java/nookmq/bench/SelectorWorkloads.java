package nookmq.bench;

import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.util.Map;

/** The workloads with selectors. */
final class SelectorWorkloads {
    static final int BACKLOG_SIZE = 100_000;
    static final String BACKLOG_QUEUE = "backlog";

    private static final int SUBSCRIBER_COUNT = 1000;

    private SelectorWorkloads() {}

    static Map<String, Double> measureSelectiveSubscribers(Broker broker, int count) throws JMSException {
        Session session = broker.createSession();
        Destination topic = session.createTopic("prices");
        var subscribers = new MessageConsumer[SUBSCRIBER_COUNT];
        for (int id = 0; id < SUBSCRIBER_COUNT; id++) {
            subscribers[id] = session.createConsumer(topic, "id = " + id);
        }
        MessageProducer producer = broker.createProducer(session, topic);
        var sequence = new MessageSequence(session);
        var stopwatch = new Stopwatch();
        for (int firstNumber = 0; firstNumber < count; firstNumber += SUBSCRIBER_COUNT) {
            for (int id = 0; id < SUBSCRIBER_COUNT; id++) {
                Message message = sequence.createTextMessage(firstNumber + id);
                message.setIntProperty("id", id);
                producer.send(message);
            }
            for (int id = 0; id < SUBSCRIBER_COUNT; id++) {
                MessageSequence.expectNumber(subscribers[id], firstNumber + id);
            }
        }
        return stopwatch.getThroughput(count);
    }

    static Map<String, Double> measureSelectorBehindBacklog(Broker broker, int count) throws JMSException {
        Session backlogSession = broker.createSession(Session.SESSION_TRANSACTED);
        Destination queue = backlogSession.createQueue(BACKLOG_QUEUE);
        MessageProducer backlogProducer = broker.createProducer(backlogSession, queue);
        var backlog = new MessageSequence(backlogSession);
        for (int number = 0; number < BACKLOG_SIZE; number++) {
            backlogProducer.send(backlog.createMessage(number));
        }
        backlogProducer.send(createRedMessage(backlog, 0));
        backlogSession.commit();

        Session session = broker.createSession();
        MessageProducer producer = broker.createProducer(session, queue);
        var sequence = new MessageSequence(session);
        var firstMessageStopwatch = new Stopwatch();
        MessageConsumer consumer = session.createConsumer(queue, "colour = 'red'");
        MessageSequence.expectNumber(consumer, 0);
        double first = firstMessageStopwatch.getElapsedSeconds();
        var stopwatch = new Stopwatch();
        for (int number = 1; number <= count; number++) {
            producer.send(createRedMessage(sequence, number));
            MessageSequence.expectNumber(consumer, number);
        }
        return Map.of("first", first, "rate", count / stopwatch.getElapsedSeconds());
    }

    private static Message createRedMessage(MessageSequence sequence, int number) throws JMSException {
        Message message = sequence.createTextMessage(number);
        message.setStringProperty("colour", "red");
        return message;
    }
}
