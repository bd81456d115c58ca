package nookmq.bench;

import jakarta.jms.Session;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;

/** The persistent workloads. */
final class DiskWorkloads {
    /** The number of messages received from each store that {@link #measureReopen} has filled. */
    private static final Map<Path, Integer> RECEIVED_COUNTS = new HashMap<>();

    private DiskWorkloads() {}

    static Map<String, Double> measureSend(Provider provider, Path directory, StreamConfig config) throws Exception {
        try (Broker broker = provider.start(Files.createTempDirectory(directory, "store"))) {
            Map<String, Double> measurements = StreamWorkload.measureThroughput(broker, config);
            StreamWorkload.measureDrain(broker, config);
            return measurements;
        }
    }

    static Map<String, Double> measureDrain(Provider provider, Path directory, int count) throws Exception {
        Path store = Files.createTempDirectory(directory, "store");
        StreamConfig config = fillStore(provider, store, count);
        try (Broker broker = provider.start(store)) {
            return StreamWorkload.measureDrain(broker, config);
        }
    }

    /**
     * Filling a store is slow, so all rounds share one store and each receives its next message.
     */
    static Map<String, Double> measureReopen(Provider provider, Path directory, int count) throws Exception {
        if (!RECEIVED_COUNTS.containsKey(directory)) {
            fillStore(provider, directory, count);
        }
        int next = RECEIVED_COUNTS.merge(directory, 1, Integer::sum) - 1;
        var stopwatch = new Stopwatch();
        try (Broker broker = provider.start(directory)) {
            Session session = broker.createSession();
            MessageSequence.expectNumber(session.createConsumer(session.createQueue(StreamWorkload.QUEUE)), next);
            return Map.of("first", stopwatch.getElapsedSeconds());
        }
    }

    private static StreamConfig fillStore(Provider provider, Path store, int count) throws Exception {
        var config = new StreamConfig(1, 0, 10 * StreamConfig.COMMIT_BATCH_SIZE, count);
        try (Broker broker = provider.start(store)) {
            StreamWorkload.measureThroughput(broker, config);
        }
        return config;
    }
}
