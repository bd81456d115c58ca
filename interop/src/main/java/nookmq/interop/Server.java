package nookmq.interop;

/** A broker that the launcher can start and stop. */
interface Server {
  void start() throws Exception;

  void stop() throws Exception;
}
