package nookmq.interop;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.artemis.api.core.ActiveMQException;
import org.apache.activemq.artemis.api.core.Message;
import org.apache.activemq.artemis.core.server.RoutingContext;
import org.apache.activemq.artemis.core.server.plugin.ActiveMQServerMessagePlugin;

/**
 * Simulates content validation: rejects a message as many times as its "reject" property specifies.
 * Artemis has already recorded the message's duplicate key when this plugin runs.
 */
final class RejectionPlugin implements ActiveMQServerMessagePlugin {
  private final Map<String, Integer> attemptCounts = new ConcurrentHashMap<>();

  @Override
  public void beforeMessageRoute(
      Message message, RoutingContext context, boolean direct, boolean rejectDuplicates)
      throws ActiveMQException {
    if (message.getObjectProperty("reject") instanceof Integer rejectionCount
        && attemptCounts.merge(message.getAddress() + " " + rejectionCount, 1, Integer::sum)
            <= rejectionCount) {
      throw new ActiveMQException("content validation failed");
    }
  }
}
