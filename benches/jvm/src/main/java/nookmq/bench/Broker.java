package nookmq.bench;

import jakarta.jms.Connection;
import jakarta.jms.ConnectionFactory;
import jakarta.jms.DeliveryMode;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MessageProducer;
import jakarta.jms.Session;
import java.util.ArrayList;
import java.util.List;

/** A running broker and its client connections. */
final class Broker implements AutoCloseable {
    private final ConnectionFactory factory;
    private final boolean persistent;
    private final AutoCloseable server;
    private final List<Connection> connections = new ArrayList<>();

    Broker(ConnectionFactory factory, boolean persistent, AutoCloseable server) {
        this.factory = factory;
        this.persistent = persistent;
        this.server = server;
    }

    /** Creates a session on a new, started connection, so that threads share no transport. */
    Session createSession(int mode) throws JMSException {
        Connection connection = factory.createConnection();
        connections.add(connection);
        connection.start();
        return connection.createSession(mode == Session.SESSION_TRANSACTED, mode);
    }

    Session createSession() throws JMSException {
        return createSession(Session.AUTO_ACKNOWLEDGE);
    }

    MessageProducer createProducer(Session session, Destination destination) throws JMSException {
        MessageProducer producer = session.createProducer(destination);
        producer.setDeliveryMode(persistent ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT);
        producer.setDisableMessageID(true);
        producer.setDisableMessageTimestamp(true);
        return producer;
    }

    @Override
    public void close() {
        try {
            for (Connection connection : connections) {
                connection.close();
            }
            server.close();
        } catch (Exception error) {
            throw new IllegalStateException("the broker did not stop", error);
        }
    }
}
