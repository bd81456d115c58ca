package nookmq.bench;

import java.nio.file.Path;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.region.group.SimpleMessageGroupMapFactory;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.policy.PolicyMap;
import org.apache.activemq.broker.region.policy.VMPendingQueueMessageStoragePolicy;
import org.apache.activemq.broker.region.policy.VMPendingSubscriberMessageStoragePolicy;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.store.kahadb.KahaDBPersistenceAdapter;

/**
 * Embedded ActiveMQ Classic over {@code vm://}. Without {@code asyncDispatch} the sender's thread
 * also dispatches to the consumer, which is fastest but deadlocks a transacted consumer.
 */
record Classic(boolean asyncTransport, boolean asyncDispatch) implements Provider {
    @Override
    public Broker start(Path directory) throws Exception {
        boolean persistent = directory != null;
        var service = new BrokerService();
        service.setBrokerName("bench");
        service.setUseJmx(false);
        service.setAdvisorySupport(false);
        service.setEnableStatistics(false);
        service.setUseShutdownHook(false);
        service.setPersistent(persistent);
        service.getSystemUsage().getMemoryUsage().setLimit(2L << 30);
        service.setDestinationPolicy(createPolicyMap(persistent));
        if (persistent) {
            service.setDataDirectoryFile(directory.toFile());
            service.setPersistenceAdapter(createKahaDb(directory));
        }
        service.start();
        return new Broker(createFactory(), persistent, service::stop);
    }

    private ActiveMQConnectionFactory createFactory() {
        var factory = new ActiveMQConnectionFactory("vm://bench?create=false&async=" + asyncTransport);
        factory.setCopyMessageOnSend(false);
        factory.setAlwaysSessionAsync(false);
        factory.setDispatchAsync(asyncDispatch);
        factory.setWatchTopicAdvisories(false);
        factory.setCheckForDuplicates(false);
        return factory;
    }

    private static PolicyMap createPolicyMap(boolean persistent) {
        var policies = new PolicyMap();
        policies.setDefaultEntry(createPolicy(persistent));
        // A selector sees only the messages that are paged in.
        PolicyEntry backlogPolicy = createPolicy(persistent);
        backlogPolicy.setMaxPageSize(2 * SelectorWorkloads.BACKLOG_SIZE);
        policies.put(new ActiveMQQueue(SelectorWorkloads.BACKLOG_QUEUE), backlogPolicy);
        return policies;
    }

    private static PolicyEntry createPolicy(boolean persistent) {
        var entry = new PolicyEntry();
        entry.setOptimizedDispatch(true);
        entry.setEnableAudit(false);
        entry.setProducerFlowControl(false);
        entry.setExpireMessagesPeriod(0);
        // The default map evicts all but 1,024 groups, which breaks their ordering.
        entry.setMessageGroupMapFactory(new SimpleMessageGroupMapFactory());
        if (!persistent) {
            entry.setPendingQueuePolicy(new VMPendingQueueMessageStoragePolicy());
            entry.setPendingSubscriberPolicy(new VMPendingSubscriberMessageStoragePolicy());
        }
        return entry;
    }

    private static KahaDBPersistenceAdapter createKahaDb(Path directory) {
        var store = new KahaDBPersistenceAdapter();
        store.setDirectory(directory.toFile());
        store.setPreallocationStrategy("zeros");
        store.setConcurrentStoreAndDispatchQueues(false);
        return store;
    }
}
