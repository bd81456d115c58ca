package nookmq.interop;

import java.io.File;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.core.config.ClusterConnectionConfiguration;
import org.apache.activemq.artemis.core.config.Configuration;
import org.apache.activemq.artemis.core.config.ha.SharedStoreBackupPolicyConfiguration;
import org.apache.activemq.artemis.core.config.ha.SharedStorePrimaryPolicyConfiguration;
import org.apache.activemq.artemis.core.config.impl.ConfigurationImpl;
import org.apache.activemq.artemis.core.config.impl.SecurityConfiguration;
import org.apache.activemq.artemis.core.security.Role;
import org.apache.activemq.artemis.core.server.JournalType;
import org.apache.activemq.artemis.core.server.cluster.impl.MessageLoadBalancingType;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.core.settings.impl.AddressFullMessagePolicy;
import org.apache.activemq.artemis.core.settings.impl.AddressSettings;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;
import org.apache.activemq.artemis.spi.core.security.jaas.InVMLoginModule;

/**
 * ActiveMQ Artemis with the policies that the scenarios assume.
 *
 * <p>Options: {@code port}; {@code data}, the journal directory; {@code tls-port} with {@code
 * keystore}; {@code peer}, the port of the other node of a cluster; {@code role=primary|backup},
 * for a pair that shares {@code data}; {@code rejecter=true}, to add a {@link RejectionPlugin}.
 *
 * <p>Clients connect anonymously, or as "alice" with the password "s3cr/t". Addresses with the
 * prefix "full." reject messages beyond 10 KiB, and those with "blocked." withhold credit instead.
 * No user has the send permission for the prefix "locked.".
 */
final class Artemis implements Server {
  private static final int SMALL_ADDRESS_BYTES = 10 * 1024;

  private final Map<String, String> options;
  private EmbeddedActiveMQ broker;

  Artemis(Map<String, String> options) {
    this.options = options;
  }

  @Override
  public void start() throws Exception {
    Configuration config = new ConfigurationImpl();
    config.setBrokerInstance(new File(options.get("data")));
    config.setJournalType(JournalType.NIO).setJournalFileSize(1024 * 1024).setMaxDiskUsage(-1);
    // Tests kill the process but never simulate a power loss, so syncing is unnecessary.
    config.setJournalDatasync(false);
    config.setJournalBufferTimeout_NIO(100_000).setJMXManagementEnabled(false);
    addAcceptors(config);
    setPolicies(config);
    if (options.containsKey("rejecter")) {
      config.registerBrokerPlugin(new RejectionPlugin());
    }
    configureCluster(config);

    broker = new EmbeddedActiveMQ().setConfiguration(config);
    broker.setSecurityManager(createSecurityManager());
    broker.start();
    if (options.containsKey("peer")
        && !broker.waitClusterForming(100, TimeUnit.MILLISECONDS, 900, 2)) {
      throw new TimeoutException("the node on port " + options.get("peer") + " did not join");
    }
  }

  @Override
  public void stop() throws Exception {
    broker.stop();
  }

  private static String formatLoopbackUrl(String port) {
    return "tcp://127.0.0.1:" + port;
  }

  private void addAcceptors(Configuration config) throws Exception {
    config.addAcceptorConfiguration("plain", formatLoopbackUrl(options.get("port")));
    if (options.containsKey("tls-port")) {
      String tls = "?sslEnabled=true;keyStorePassword=interop;keyStorePath=";
      config.addAcceptorConfiguration(
          "tls", formatLoopbackUrl(options.get("tls-port")) + tls + options.get("keystore"));
    }
  }

  private static void setPolicies(Configuration config) {
    config.setPersistDeliveryCountBeforeDelivery(true);
    config.addAddressSetting(
        "#",
        new AddressSettings()
            .setMaxDeliveryAttempts(10)
            .setDeadLetterAddress(SimpleString.of("DLQ"))
            .setAutoCreateDeadLetterResources(true)
            .setRedistributionDelay(0));
    config.addAddressSetting("full.#", createSizeLimit(AddressFullMessagePolicy.FAIL));
    config.addAddressSetting("blocked.#", createSizeLimit(AddressFullMessagePolicy.BLOCK));
    // Otherwise a send to a deleted temporary queue creates a queue of that name.
    config.setUuidNamespace("temporary");
    config.addAddressSetting(
        "temporary.#",
        new AddressSettings().setAutoCreateAddresses(false).setAutoCreateQueues(false));
    config.putSecurityRoles("#", Set.of(createRole(true)));
    config.putSecurityRoles("locked.#", Set.of(createRole(false)));
  }

  private static AddressSettings createSizeLimit(AddressFullMessagePolicy fullPolicy) {
    return new AddressSettings()
        .setMaxSizeBytes(SMALL_ADDRESS_BYTES)
        .setAddressFullMessagePolicy(fullPolicy);
  }

  private static Role createRole(boolean canSend) {
    return new Role(
        "users", canSend, true, true, true, true, true, true, true, true, true, true, true);
  }

  private static ActiveMQJAASSecurityManager createSecurityManager() {
    SecurityConfiguration users = new SecurityConfiguration();
    Map.of("guest", "guest", "alice", "s3cr/t")
        .forEach(
            (name, password) -> {
              users.addUser(name, password);
              users.addRole(name, "users");
            });
    users.setDefaultUser("guest");
    return new ActiveMQJAASSecurityManager(InVMLoginModule.class.getName(), users);
  }

  private void configureCluster(Configuration config) throws Exception {
    if (options.containsKey("peer")) {
      config.addConnectorConfiguration("self", formatLoopbackUrl(options.get("port")));
      config.addConnectorConfiguration("peer", formatLoopbackUrl(options.get("peer")));
      config.setClusterPassword("interop");
      config.addClusterConfiguration(
          new ClusterConnectionConfiguration()
              .setName("pair")
              .setConnectorName("self")
              .setStaticConnectors(List.of("peer"))
              .setMessageLoadBalancingType(MessageLoadBalancingType.ON_DEMAND));
    }
    if ("primary".equals(options.get("role"))) {
      config.setHAPolicyConfiguration(new SharedStorePrimaryPolicyConfiguration());
    } else if ("backup".equals(options.get("role"))) {
      config.setHAPolicyConfiguration(new SharedStoreBackupPolicyConfiguration());
    }
  }
}
