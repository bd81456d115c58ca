package nookmq.bench;

import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.IntStream;

/**
 * Producer and consumer threads on one queue. A message's number is {@code sequence * producerCount
 * + producerIndex}.
 */
final class StreamWorkload {
    static final String QUEUE = "bench";

    private static final int GROUP_COUNT = 10_000;
    private static final String[] GROUP_NAMES =
            IntStream.range(0, GROUP_COUNT).mapToObj(group -> "unit-" + group).toArray(String[]::new);

    private final Broker broker;
    private final StreamConfig config;
    private final boolean isGrouped;
    private final AtomicInteger received = new AtomicInteger();
    private final AtomicIntegerArray nextInGroup = new AtomicIntegerArray(GROUP_COUNT);
    private final AtomicReference<Map<String, Double>> measurements = new AtomicReference<>();
    private Stopwatch stopwatch;

    private StreamWorkload(Broker broker, StreamConfig config, boolean isGrouped) {
        this.broker = broker;
        this.config = config;
        this.isGrouped = isGrouped;
    }

    /** Measures throughput. With no consumers, measures only the sends. */
    static Map<String, Double> measureThroughput(Broker broker, StreamConfig config) throws Exception {
        return new StreamWorkload(broker, config, false).measure(true);
    }

    /** Measures messages in 10,000 groups, each acknowledged by the client. */
    static Map<String, Double> measureGrouped(Broker broker, StreamConfig config) throws Exception {
        return new StreamWorkload(broker, config, true).measure(true);
    }

    /** Receives the messages that {@code sent} left on the queue, 100 per commit. */
    static Map<String, Double> measureDrain(Broker broker, StreamConfig sent) throws Exception {
        var config = new StreamConfig(sent.producerCount(), 1, StreamConfig.COMMIT_BATCH_SIZE, sent.count());
        return new StreamWorkload(broker, config, false).measure(false);
    }

    private Map<String, Double> measure(boolean hasProducers) throws Exception {
        List<Callable<Long>> jobs = new ArrayList<>();
        for (int index = 0; hasProducers && index < config.producerCount(); index++) {
            jobs.add(createProducerJob(index));
        }
        // A consumer prefetches from its creation, so the timer for a backlog starts before that.
        stopwatch = new Stopwatch();
        for (int index = 0; index < config.consumerCount(); index++) {
            jobs.add(createConsumerJob());
        }
        if (hasProducers) {
            stopwatch = new Stopwatch();
        }
        long sum = Stopwatch.runConcurrently(jobs).stream().mapToLong(Long::longValue).sum();
        long total = config.getTotalCount();
        if (config.consumerCount() == 0) {
            return stopwatch.getThroughput(total);
        }
        MessageSequence.check(sum == total * (total - 1) / 2, "a message was lost or duplicated");
        return measurements.get();
    }

    private Callable<Long> createProducerJob(int index) throws JMSException {
        Session session = broker.createSession(config.getSessionMode());
        MessageProducer producer = broker.createProducer(session, session.createQueue(QUEUE));
        var sequence = new MessageSequence(session);
        return () -> {
            for (int sent = 0; sent < config.getCountPerProducer(); sent++) {
                int number = sent * config.producerCount() + index;
                Message message = sequence.createMessage(number);
                if (isGrouped) {
                    message.setStringProperty("JMSXGroupID", GROUP_NAMES[number % GROUP_COUNT]);
                }
                producer.send(message);
                if (config.shouldCommitAfter(sent + 1)) {
                    session.commit();
                }
            }
            return 0L;
        };
    }

    private Callable<Long> createConsumerJob() throws JMSException {
        Session session = broker.createSession(isGrouped ? Session.CLIENT_ACKNOWLEDGE : config.getSessionMode());
        MessageConsumer consumer = session.createConsumer(session.createQueue(QUEUE));
        return () -> consumeMessages(session, consumer);
    }

    /** Returns the sum of the received message numbers. */
    private long consumeMessages(Session session, MessageConsumer consumer) throws JMSException {
        int[] minNextNumbers = new int[config.producerCount()];
        long sum = 0;
        while (received.get() < config.getTotalCount()) {
            Message message = consumer.receive(20);
            if (message == null) {
                MessageSequence.check(stopwatch.getElapsedSeconds() < 120, "receive timed out");
                continue;
            }
            int number = (int) MessageSequence.parseNumber(message);
            sum += number;
            if (isGrouped) {
                MessageSequence.check(nextInGroup.getAndIncrement(number % GROUP_COUNT) == number / GROUP_COUNT,
                        "a group is out of order");
                message.acknowledge();
            } else {
                MessageSequence.check(number >= minNextNumbers[number % minNextNumbers.length],
                        "a message arrived out of order");
                minNextNumbers[number % minNextNumbers.length] = number + 1;
            }
            int processedCount = received.incrementAndGet();
            boolean isLast = processedCount == config.getTotalCount();
            if (config.shouldCommitAfter(processedCount) || isLast && config.batchSize() > 0) {
                session.commit();
            }
            if (isLast) {
                measurements.set(stopwatch.getThroughput(processedCount));
            }
        }
        return sum;
    }
}
