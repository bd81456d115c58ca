package nookmq.interop;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.apache.commons.io.FileUtils;

/**
 * Runs one broker on loopback: {@code Launcher artemis|classic port=N [name=value...]}.
 *
 * <p>Prints "ready" once the broker has started. Exits when standard input is closed, so a broker
 * never outlives the test that started it.
 */
public final class Launcher {
  private Launcher() {}

  /** Serves until standard input ends. */
  static void main(String[] args) {
    try {
      runServer(args);
      System.exit(0);
    } catch (Exception error) {
      error.printStackTrace();
      System.exit(1);
    }
  }

  private static void runServer(String[] args) throws Exception {
    Map<String, String> options = new HashMap<>();
    for (int i = 1; i < args.length; i++) {
      String[] option = args[i].split("=", 2);
      options.put(option[0], option[1]);
    }
    Path tempDirectory = null;
    if (!options.containsKey("data")) {
      tempDirectory = Files.createTempDirectory("nookmq-broker");
      options.put("data", tempDirectory.toString());
    }
    Server server = createServer(args[0], options);
    try {
      server.start();
      IO.println("ready");
      System.in.readAllBytes();
      server.stop();
    } finally {
      if (tempDirectory != null) {
        FileUtils.deleteDirectory(tempDirectory.toFile());
      }
    }
  }

  private static Server createServer(String kind, Map<String, String> options) {
    return switch (kind) {
      case "artemis" -> new Artemis(options);
      case "classic" -> new Classic(options);
      default -> throw new IllegalArgumentException("expected artemis or classic, got " + kind);
    };
  }
}
