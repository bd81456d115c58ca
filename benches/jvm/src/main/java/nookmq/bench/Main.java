package nookmq.bench;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.apache.qpid.jms.JmsConnectionFactory;

/**
 * A long-lived child process of the Rust harness. Each line on standard input is a request, {@code
 * WORKLOAD COUNT VARIANT DIRECTORY}, and the response is one line of JSON.
 */
public final class Main {
    private static final int TIMEOUT_SECONDS = 180;

    private Main() {}

    static void main() {
        int status = 0;
        ExecutorService worker = Executors.newSingleThreadExecutor();
        try (var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = requests.readLine(); line != null; line = requests.readLine()) {
                String[] request = line.split(" ", 4);
                Map<String, Double> measurements =
                        worker.submit(() -> handleRequest(request)).get(TIMEOUT_SECONDS, TimeUnit.SECONDS);
                // Collect garbage now, so that this process is idle while other implementations are
                // measured.
                System.gc();
                IO.println(formatJson(measurements));
            }
        } catch (Exception error) {
            error.printStackTrace();
            status = 1;
        }
        // Broker threads would keep the process alive.
        Runtime.getRuntime().halt(status);
    }

    private static Map<String, Double> handleRequest(String... request) throws Exception {
        String workload = request[0];
        int count = Integer.parseInt(request[1]);
        Path directory = Path.of(request[3]);
        if ("serve".equals(workload)) {
            return Map.of("port", (double) new Artemis(0).serveOnLoopback(null));
        }
        Provider provider = createProvider(request[2]);
        return switch (workload) {
            case "W7a" -> DiskWorkloads.measureSend(provider, directory, new StreamConfig(1, 0, 0, count));
            case "W7b" -> DiskWorkloads.measureSend(provider, directory, new StreamConfig(16, 0, 0, count));
            case "W7c" -> DiskWorkloads.measureSend(
                    provider, directory, new StreamConfig(1, 0, StreamConfig.COMMIT_BATCH_SIZE, count));
            case "W7d" -> DiskWorkloads.measureDrain(provider, directory, count);
            case "W7e" -> DiskWorkloads.measureReopen(provider, directory, count);
            case "W9" -> MemoryWorkloads.measureStartup(provider, count);
            default -> runInMemoryWorkload(provider, workload, count);
        };
    }

    private static Map<String, Double> runInMemoryWorkload(Provider provider, String workload, int count)
            throws Exception {
        try (Broker broker = provider.startInMemory()) {
            return switch (workload) {
                case "W1" -> MemoryWorkloads.measureSendThenReceive(broker, count);
                case "W2", "W15a" -> StreamWorkload.measureThroughput(broker, new StreamConfig(1, 1, 0, count));
                case "W3" -> StreamWorkload.measureThroughput(broker, new StreamConfig(4, 4, 0, count));
                case "W4", "W15b" -> StreamWorkload.measureThroughput(
                        broker, new StreamConfig(1, 1, StreamConfig.COMMIT_BATCH_SIZE, count));
                case "W5" -> MemoryWorkloads.measureFanOut(broker, count);
                case "W6", "W15c" -> MemoryWorkloads.measureRoundTrips(broker, count);
                case "W8" -> MemoryWorkloads.measureMemoryUsage(broker, count);
                case "W10" -> SelectorWorkloads.measureSelectiveSubscribers(broker, count);
                case "W11" -> SelectorWorkloads.measureSelectorBehindBacklog(broker, count);
                case "W12" -> StreamWorkload.measureGrouped(broker, new StreamConfig(4, 4, 0, count));
                default -> throw new IllegalArgumentException("unknown workload " + workload);
            };
        }
    }

    /** {@code variant} is the name of an embedded broker, or the URL of a remote one. */
    private static Provider createProvider(String variant) {
        return switch (variant) {
            case "classic-direct" -> new Classic(false, false);
            case "classic-sync" -> new Classic(false, true);
            case "classic-async" -> new Classic(true, true);
            case "artemis", "artemis-unbuffered" -> new Artemis(0);
            case "artemis-buffered" -> new Artemis(Artemis.SHORT_BUFFER_NANOS);
            default -> _ -> new Broker(new JmsConnectionFactory(variant), false, () -> {});
        };
    }

    private static String formatJson(Map<String, Double> measurements) {
        return measurements.entrySet().stream()
                .map(measurement -> "\"" + measurement.getKey() + "\":" + measurement.getValue())
                .collect(Collectors.joining(",", "{", "}"));
    }
}
