package nookmq.bench;

import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorCompletionService;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Measures wall-clock and CPU time since its creation. */
final class Stopwatch {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    private final long startCpu = SYSTEM.getProcessCpuTime();
    private final long start = System.nanoTime();

    double getElapsedSeconds() {
        return (System.nanoTime() - start) / 1e9;
    }

    double getCpuSeconds() {
        return (SYSTEM.getProcessCpuTime() - startCpu) / 1e9;
    }

    Map<String, Double> getThroughput(long messages) {
        return Map.of("rate", messages / getElapsedSeconds(), "cpu", getCpuSeconds() / messages);
    }

    /** Runs each job on its own thread, and fails as soon as one job fails. */
    static <T> List<T> runConcurrently(List<Callable<T>> jobs) throws Exception {
        ExecutorService threads = Executors.newFixedThreadPool(jobs.size());
        try {
            var finished = new ExecutorCompletionService<T>(threads);
            jobs.forEach(finished::submit);
            var results = new ArrayList<T>();
            while (results.size() < jobs.size()) {
                results.add(finished.take().get());
            }
            return results;
        } finally {
            threads.shutdown();
        }
    }
}
