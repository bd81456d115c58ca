package nookmq.bench;

import java.io.OutputStream;
import java.net.InetAddress;
import java.nio.file.Path;

/**
 * Artemis as an AMQP server with a synced journal. It takes {@code buffered|unbuffered DIRECTORY},
 * prints its {@code HOST:PORT}, and exits when standard input closes.
 */
public final class ArtemisServer {
    private ArtemisServer() {}

    static void main(String... arguments) throws Exception {
        var artemis = new Artemis("buffered".equals(arguments[0]) ? Artemis.SHORT_BUFFER_NANOS : 0);
        int port = artemis.serveOnLoopback(Path.of(arguments[1]));
        IO.println(InetAddress.getLoopbackAddress().getHostAddress() + ":" + port);
        System.in.transferTo(OutputStream.nullOutputStream());
        // Broker threads would keep the process alive.
        Runtime.getRuntime().halt(0);
    }
}
