package nookmq.bench;

import java.net.InetAddress;
import java.nio.file.Path;
import org.apache.activemq.artemis.core.config.Configuration;
import org.apache.activemq.artemis.core.config.impl.ConfigurationImpl;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.ActiveMQServers;
import org.apache.activemq.artemis.core.server.JournalType;
import org.apache.activemq.artemis.core.settings.impl.AddressSettings;
import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;

/**
 * Embedded ActiveMQ Artemis. Its journal buffers writes for {@code bufferNanos} before each sync.
 */
record Artemis(int bufferNanos) implements Provider {
    /**
     * About the duration of one sync. The default of 3.3 ms limits a producer to 300 messages/s.
     */
    static final int SHORT_BUFFER_NANOS = 50_000;

    private static final String IN_VM = "vm://0";
    private static final String ACCEPTOR = "benchmark";

    @Override
    public Broker start(Path directory) throws Exception {
        ActiveMQServer server = startServer(IN_VM, directory);
        var factory = new ActiveMQConnectionFactory(IN_VM);
        factory.setProducerWindowSize(-1);
        factory.setCacheDestinations(true);
        return new Broker(factory, directory != null, () -> {
            factory.close();
            server.stop();
        });
    }

    /** Starts an AMQP broker that runs until this process exits, and returns its port. */
    int serveOnLoopback(Path directory) throws Exception {
        String address = "tcp://" + InetAddress.getLoopbackAddress().getHostAddress() + ":0?protocols=AMQP";
        return startServer(address, directory).getRemotingService().getAcceptor(ACCEPTOR).getActualPort();
    }

    /** Without a {@code directory}, the broker has no journal. */
    private ActiveMQServer startServer(String address, Path directory) throws Exception {
        Configuration settings = createConfiguration().addAcceptorConfiguration(ACCEPTOR, address);
        if (directory != null) {
            settings.setBrokerInstance(directory.toFile());
            settings.setJournalType(JournalType.NIO).setJournalBufferTimeout_NIO(bufferNanos).setJournalPoolFiles(10);
        }
        ActiveMQServer server = ActiveMQServers.newActiveMQServer(settings, directory != null);
        server.start();
        return server;
    }

    private static Configuration createConfiguration() {
        var neverPage = new AddressSettings().setMaxSizeBytes(-1).setMaxSizeMessages(-1);
        return new ConfigurationImpl()
                .setSecurityEnabled(false)
                .setJMXManagementEnabled(false)
                .setCriticalAnalyzer(false)
                .setMaxDiskUsage(-1)
                .setGlobalMaxSize(Long.MAX_VALUE)
                .setMessageExpiryScanPeriod(-1)
                .addAddressSetting("#", neverPage);
    }
}
