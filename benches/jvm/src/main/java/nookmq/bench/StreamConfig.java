package nookmq.bench;

import jakarta.jms.Session;

/** Thread counts, messages per commit (0 for no transaction) and total message count. */
record StreamConfig(int producerCount, int consumerCount, int batchSize, int count) {
    static final int COMMIT_BATCH_SIZE = 100;

    int getCountPerProducer() {
        return count / producerCount;
    }

    int getTotalCount() {
        return getCountPerProducer() * producerCount;
    }

    int getSessionMode() {
        return batchSize > 0 ? Session.SESSION_TRANSACTED : Session.AUTO_ACKNOWLEDGE;
    }

    boolean shouldCommitAfter(int processedCount) {
        return batchSize > 0 && (processedCount % batchSize == 0 || processedCount == getCountPerProducer());
    }
}
