package nookmq.bench;

import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MessageConsumer;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.lang.management.BufferPoolMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;

/** The in-memory workloads other than streams and selectors. */
final class MemoryWorkloads {
    private static final int SUBSCRIBER_COUNT = 8;

    private MemoryWorkloads() {}

    static Map<String, Double> measureSendThenReceive(Broker broker, int count) throws JMSException {
        Session session = broker.createSession();
        Destination queue = session.createQueue(StreamWorkload.QUEUE);
        MessageProducer producer = broker.createProducer(session, queue);
        MessageConsumer consumer = session.createConsumer(queue);
        var sequence = new MessageSequence(session);
        var stopwatch = new Stopwatch();
        for (int number = 0; number < count; number++) {
            producer.send(sequence.createMessage(number));
            MessageSequence.expectNumber(consumer, number);
        }
        return stopwatch.getThroughput(count);
    }

    static Map<String, Double> measureFanOut(Broker broker, int count) throws Exception {
        Session session = broker.createSession();
        Destination topic = session.createTopic("prices");
        MessageProducer producer = broker.createProducer(session, topic);
        var sequence = new MessageSequence(session, 1024);
        List<Callable<Void>> jobs = new ArrayList<>();
        for (int index = 0; index < SUBSCRIBER_COUNT; index++) {
            MessageConsumer subscriber = broker.createSession().createConsumer(topic);
            jobs.add(createLoop(count, number -> MessageSequence.expectNumber(subscriber, number)));
        }
        jobs.add(createLoop(count, number -> producer.send(sequence.createMessage(number))));
        var stopwatch = new Stopwatch();
        Stopwatch.runConcurrently(jobs);
        return stopwatch.getThroughput((long) count * SUBSCRIBER_COUNT);
    }

    static Map<String, Double> measureRoundTrips(Broker broker, int count) throws Exception {
        Session client = broker.createSession();
        Session server = broker.createSession();
        Destination requests = client.createQueue("requests");
        Destination replies = client.createQueue("replies");
        MessageProducer requestProducer = broker.createProducer(client, requests);
        MessageConsumer requestConsumer = server.createConsumer(requests);
        MessageProducer replyProducer = broker.createProducer(server, replies);
        MessageConsumer replyConsumer = client.createConsumer(replies);
        var request = new MessageSequence(client);
        var reply = new MessageSequence(server);
        double[] roundTripSeconds = new double[count];
        Callable<Void> serverJob = createLoop(count, number ->
                replyProducer.send(reply.createMessage(MessageSequence.receiveNumber(requestConsumer))));
        Callable<Void> clientJob = createLoop(count, number -> {
            long start = System.nanoTime();
            requestProducer.send(request.createMessage(number));
            MessageSequence.expectNumber(replyConsumer, number);
            roundTripSeconds[number] = (System.nanoTime() - start) / 1e9;
        });
        var stopwatch = new Stopwatch();
        Stopwatch.runConcurrently(List.of(serverJob, clientJob));
        double cpu = stopwatch.getCpuSeconds() / count;
        Arrays.sort(roundTripSeconds);
        return Map.of("p50", roundTripSeconds[count / 2], "p99", roundTripSeconds[(int) (count * 0.99)], "cpu", cpu);
    }

    static Map<String, Double> measureMemoryUsage(Broker broker, int count) throws Exception {
        var config = new StreamConfig(1, 0, StreamConfig.COMMIT_BATCH_SIZE, count);
        long before = getLiveBytes();
        // The last commit returns once the broker holds every message.
        StreamWorkload.measureThroughput(broker, config);
        long after = getLiveBytes();
        StreamWorkload.measureDrain(broker, config);
        return Map.of("memory", (double) (after - before) / count);
    }

    static Map<String, Double> measureStartup(Provider provider, int count) throws Exception {
        double[] startupSeconds = new double[count];
        for (int index = 0; index < count; index++) {
            var stopwatch = new Stopwatch();
            try (Broker broker = provider.startInMemory()) {
                measureSendThenReceive(broker, 1);
                startupSeconds[index] = stopwatch.getElapsedSeconds();
            }
        }
        Arrays.sort(startupSeconds);
        return Map.of("first", startupSeconds[count / 2]);
    }

    private static long getLiveBytes() {
        System.gc();
        return ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed()
                + ManagementFactory.getPlatformMXBeans(BufferPoolMXBean.class).stream()
                        .mapToLong(BufferPoolMXBean::getMemoryUsed)
                        .sum();
    }

    private static Callable<Void> createLoop(int count, Iteration iteration) {
        return () -> {
            for (int number = 0; number < count; number++) {
                iteration.run(number);
            }
            return null;
        };
    }

    @FunctionalInterface
    private interface Iteration {
        void run(int number) throws JMSException;
    }
}
