package nookmq.bench;

import java.nio.file.Path;

/** Starts brokers of one product and configuration. */
@FunctionalInterface
interface Provider {
    /** Starts a broker that stores messages in {@code directory}, or in memory if that is null. */
    Broker start(Path directory) throws Exception;

    default Broker startInMemory() throws Exception {
        return start(null);
    }
}
