// A load generator on Qpid Proton. Each connection sends to its own queue and receives from it.
// Usage: client HOST:PORT QUEUE_PREFIX CONNECTION_COUNT MESSAGES_PER_CONNECTION durable|transient
// Prints the elapsed seconds and the CPU seconds that it used.

#include <inttypes.h>
#include <proton/condition.h>
#include <proton/connection.h>
#include <proton/delivery.h>
#include <proton/link.h>
#include <proton/message.h>
#include <proton/proactor.h>
#include <proton/sasl.h>
#include <proton/session.h>
#include <proton/transport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

constexpr size_t BODY_BYTES = 100;
// The number of messages that may be sent and not yet received, in total and for each connection.
constexpr uint64_t TOTAL_WINDOW = 1000;
constexpr uint64_t MIN_WINDOW = 100;

typedef struct {
  pn_connection_t *connection;
  pn_link_t *sender;
  char queue[128];
  uint64_t sent_count;
  uint64_t received_count;
} Flow;

typedef struct {
  Flow *flows;
  uint64_t flow_count;
  uint64_t message_count;
  uint64_t window;
  bool is_durable;
  uint64_t open_link_count;
  uint64_t remaining_event_count;
  double start_seconds;
  double start_cpu_seconds;
  pn_message_t *message;
  pn_rwbytes_t send_buffer;
} Run;

[[noreturn]] static void exit_with_error(const char *operation, const char *cause) {
  (void)fprintf(stderr, "%s: %s\n", operation, cause ? cause : "no description");
  _Exit(EXIT_FAILURE);
}

static double read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (double)time.tv_sec + ((double)time.tv_nsec / 1e9);
}

static bool has_started(const Run *run) { return run->open_link_count == 2 * run->flow_count; }

static void set_queue(pn_terminus_t *terminus, const char *queue) {
  pn_terminus_set_address(terminus, queue);
  pn_data_put_symbol(pn_terminus_capabilities(terminus), pn_bytes(strlen("queue"), "queue"));
}

static void open_links(const Run *run, Flow *flow) {
  pn_connection_set_container(flow->connection, flow->queue);
  pn_connection_open(flow->connection);
  pn_session_t *session = pn_session(flow->connection);
  pn_session_open(session);
  flow->sender = pn_sender(session, "sender");
  set_queue(pn_link_target(flow->sender), flow->queue);
  pn_link_open(flow->sender);
  pn_link_t *receiver = pn_receiver(session, "receiver");
  set_queue(pn_link_source(receiver), flow->queue);
  pn_link_open(receiver);
  pn_link_flow(receiver, (int)run->window);
}

static void send_messages(Run *run, Flow *flow) {
  while (has_started(run) && flow->sent_count < run->message_count &&
         flow->sent_count - flow->received_count < run->window &&
         pn_link_credit(flow->sender) > 0) {
    char body[BODY_BYTES + 1];
    (void)snprintf(body, sizeof body, "%0*" PRIu64, (int)BODY_BYTES, flow->sent_count);
    pn_message_clear(run->message);
    pn_message_set_durable(run->message, run->is_durable);
    pn_data_t *properties = pn_message_properties(run->message);
    pn_data_put_map(properties);
    pn_data_enter(properties);
    pn_data_put_string(properties, pn_bytes(strlen("region"), "region"));
    pn_data_put_string(properties, pn_bytes(strlen("europe"), "europe"));
    pn_data_exit(properties);
    pn_data_put_string(pn_message_body(run->message), pn_bytes(BODY_BYTES, body));
    pn_delivery(flow->sender, pn_dtag((const char *)&flow->sent_count, sizeof flow->sent_count));
    if (pn_message_send(run->message, flow->sender, &run->send_buffer) < 0) {
      exit_with_error("cannot send", pn_error_text(pn_message_error(run->message)));
    }
    flow->sent_count++;
  }
}

static void receive_message(Run *run, Flow *flow, pn_delivery_t *delivery) {
  pn_link_t *receiver = pn_delivery_link(delivery);
  char encoded[4096];
  ssize_t size = pn_link_recv(receiver, encoded, sizeof encoded);
  if (size < 0 || pn_message_decode(run->message, encoded, (size_t)size) != 0) {
    exit_with_error("cannot decode a message from", flow->queue);
  }
  pn_data_t *body = pn_message_body(run->message);
  pn_data_next(body);
  pn_bytes_t text = pn_data_get_string(body);
  char expected[BODY_BYTES + 1];
  (void)snprintf(expected, sizeof expected, "%0*" PRIu64, (int)BODY_BYTES, flow->received_count);
  if (text.size != BODY_BYTES || memcmp(text.start, expected, BODY_BYTES) != 0) {
    exit_with_error("a message is missing or out of order in", flow->queue);
  }
  pn_delivery_update(delivery, PN_ACCEPTED);
  pn_delivery_settle(delivery);
  flow->received_count++;
  run->remaining_event_count--;
  int used_credit = (int)run->window - pn_link_credit(receiver);
  if (used_credit >= (int)run->window / 2) {
    pn_link_flow(receiver, used_credit);
  }
}

static void handle_delivery(Run *run, Flow *flow, pn_delivery_t *delivery) {
  if (pn_link_is_receiver(pn_delivery_link(delivery))) {
    if (pn_delivery_readable(delivery) && !pn_delivery_partial(delivery)) {
      receive_message(run, flow, delivery);
    }
  } else if (pn_delivery_remote_state(delivery) == PN_ACCEPTED) {
    pn_delivery_settle(delivery);
    run->remaining_event_count--;
  } else {
    exit_with_error("a message was not accepted by", flow->queue);
  }
  send_messages(run, flow);
}

static void wake_connections(const Run *run) {
  for (uint64_t index = 0; index < run->flow_count; index++) {
    pn_connection_wake(run->flows[index].connection);
  }
}

static void handle_event(Run *run, pn_event_t *event) {
  pn_connection_t *connection = pn_event_connection(event);
  Flow *flow = connection ? pn_connection_get_context(connection) : nullptr;
  if (!flow) {
    return;
  }
  switch (pn_event_type(event)) {
    case PN_CONNECTION_INIT:
      open_links(run, flow);
      break;
    case PN_LINK_REMOTE_OPEN:
      run->open_link_count++;
      if (has_started(run)) {
        run->start_seconds = read_clock(CLOCK_MONOTONIC);
        run->start_cpu_seconds = read_clock(CLOCK_PROCESS_CPUTIME_ID);
        wake_connections(run);
      }
      break;
    case PN_CONNECTION_WAKE:
    case PN_LINK_FLOW:
      if (run->remaining_event_count == 0) {
        pn_connection_close(connection);
      } else {
        send_messages(run, flow);
      }
      break;
    case PN_DELIVERY:
      handle_delivery(run, flow, pn_event_delivery(event));
      if (run->remaining_event_count == 0) {
        printf("%f %f\n", read_clock(CLOCK_MONOTONIC) - run->start_seconds,
               read_clock(CLOCK_PROCESS_CPUTIME_ID) - run->start_cpu_seconds);
        wake_connections(run);
      }
      break;
    case PN_LINK_REMOTE_CLOSE:
    case PN_CONNECTION_REMOTE_CLOSE:
    case PN_TRANSPORT_CLOSED:
      if (run->remaining_event_count > 0) {
        exit_with_error("the server closed a link or connection of", flow->queue);
      }
      break;
    default:
      break;
  }
}

int main(int argument_count, char **arguments) {
  if (argument_count != 6) {
    exit_with_error(arguments[0], "expected 5 arguments");
  }
  Run run = {
      .flow_count = strtoull(arguments[3], nullptr, 10),
      .message_count = strtoull(arguments[4], nullptr, 10),
      .is_durable = strcmp(arguments[5], "durable") == 0,
  };
  if (run.flow_count == 0 || run.message_count == 0) {
    exit_with_error(arguments[0], "CONNECTION_COUNT and MESSAGES_PER_CONNECTION must be positive");
  }
  run.window = TOTAL_WINDOW / run.flow_count > MIN_WINDOW ? TOTAL_WINDOW / run.flow_count : MIN_WINDOW;
  // Each message is confirmed once and received once.
  run.remaining_event_count = 2 * run.flow_count * run.message_count;
  run.message = pn_message();
  run.flows = calloc(run.flow_count, sizeof(Flow));
  if (!run.flows) {
    exit_with_error(arguments[0], "out of memory");
  }

  pn_proactor_t *proactor = pn_proactor();
  for (uint64_t index = 0; index < run.flow_count; index++) {
    Flow *flow = &run.flows[index];
    (void)snprintf(flow->queue, sizeof flow->queue, "%s-%" PRIu64, arguments[2], index);
    flow->connection = pn_connection();
    pn_connection_set_context(flow->connection, flow);
    pn_transport_t *transport = pn_transport();
    pn_sasl_allowed_mechs(pn_sasl(transport), "ANONYMOUS");
    pn_proactor_connect2(proactor, flow->connection, transport, arguments[1]);
  }
  for (bool is_active = true; is_active;) {
    pn_event_batch_t *batch = pn_proactor_wait(proactor);
    for (pn_event_t *event; (event = pn_event_batch_next(batch));) {
      is_active = is_active && pn_event_type(event) != PN_PROACTOR_INACTIVE;
      handle_event(&run, event);
    }
    pn_proactor_done(proactor, batch);
  }
  pn_proactor_free(proactor);
  pn_message_free(run.message);
  free(run.send_buffer.start);
  free(run.flows);
  return EXIT_SUCCESS;
}
