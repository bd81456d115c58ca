//! A web service that queues text messages on disk and sends them to an unreliable gateway.
//!
//! `POST /texts/{phone}` responds once the text is durable, and `GET /metrics` returns Prometheus
//! metrics. The program calls its own service, shuts it down while the gateway hangs, restarts it,
//! and checks that every text was sent once, in order for each phone.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write as _;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use nookmq::{
    AckMode, Backoff, Broker, ConnectionFactory, Drained, Job, Outcome, Policy, Queue,
    TypedProducer,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::spawn_blocking;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Text {
    phone: String,
    body: String,
}

#[derive(Clone)]
struct App {
    broker: Broker,
    outbox: TypedProducer<Text>,
}

/// Runs the service, from opening its store to closing it.
async fn serve(
    listener: TcpListener,
    data: std::path::PathBuf,
    gateway: Arc<Gateway>,
    shutdown: oneshot::Receiver<()>,
) -> Result<Drained> {
    let retries =
        Policy::new().backoff(Backoff::doubling(Duration::from_millis(5), Duration::from_secs(1)));
    let broker = spawn_blocking(|| Broker::builder().policy("texts", retries).open(data)).await??;
    let factory = ConnectionFactory::new(&broker);
    let texts = Queue::new("texts")?;

    let senders = factory
        .workers(&texts)
        .typed::<Text>()
        .concurrency(4)
        .start_tasks(tokio::spawn, move |job| send_text(job, gateway.clone()))?;

    let outbox = factory
        .create_session(AckMode::Auto)?
        .create_producer(&texts)?
        .typed::<Text>()
        .with_headers(|text, message| message.with_unit_of_order(&text.phone));
    let routes = axum::Router::new()
        .route("/texts/{phone}", post(queue_text))
        .route("/metrics", get(get_metrics))
        .with_state(App { broker: broker.clone(), outbox });
    axum::serve(listener, routes).with_graceful_shutdown(async { _ = shutdown.await }).await?;

    let drained = senders.drain_async(Duration::from_millis(200)).await?;
    spawn_blocking(move || broker.close()).await??;
    Ok(drained)
}

async fn queue_text(State(app): State<App>, Path(phone): Path<String>, body: String) -> StatusCode {
    match app.outbox.send_async(&Text { phone, body }).await {
        Ok(_) => StatusCode::ACCEPTED,
        Err(nookmq::Error::LimitExceeded { .. }) => StatusCode::PAYLOAD_TOO_LARGE,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn send_text(job: Job<Text>, gateway: Arc<Gateway>) -> Result<Outcome> {
    match gateway.send(job.value()).await {
        Ok(()) => Ok(Outcome::Done),
        Err(GatewayError::RateLimited(retry_delay)) => Ok(Outcome::RetryAfter(retry_delay)),
        Err(GatewayError::NoSuchPhone) => Ok(Outcome::DeadLetter("no such phone".into())),
        Err(GatewayError::Unreachable) => Err("the gateway is unreachable".into()),
    }
}

async fn get_metrics(State(app): State<App>) -> std::result::Result<String, StatusCode> {
    // `stats` may block on disk I/O.
    let Ok(Ok(stats)) = spawn_blocking(move || app.broker.stats()).await else {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    };
    let mut page = String::from("# TYPE nookmq_messages gauge\n");
    for queue in &stats.queues {
        let name =
            queue.destination.name().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let states = [
            ("ready", queue.ready),
            ("blocked", queue.blocked),
            ("delayed", queue.delayed),
            ("in_flight", queue.in_flight),
        ];
        for (state, count) in states {
            _ = writeln!(page, r#"nookmq_messages{{queue="{name}",state="{state}"}} {count}"#);
        }
    }
    let counts = stats.counts;
    for (name, count) in
        [("sent", counts.sent), ("retried", counts.returned), ("dead", counts.dead)]
    {
        _ = writeln!(page, "# TYPE nookmq_{name}_total counter\nnookmq_{name}_total {count}");
    }
    Ok(page)
}

/// Simulates a provider's API. The first attempt fails for two texts in three, and while
/// `should_hang` is set the gateway never responds for one phone.
#[derive(Default)]
struct Gateway {
    attempted: Mutex<HashSet<Text>>,
    sent: watch::Sender<Vec<Text>>,
    should_hang: Mutex<bool>,
    hang_started: Notify,
}

enum GatewayError {
    Unreachable,
    RateLimited(Duration),
    NoSuchPhone,
}

impl Gateway {
    async fn send(&self, text: &Text) -> std::result::Result<(), GatewayError> {
        if text.phone == "0" {
            return Err(GatewayError::NoSuchPhone);
        }
        if text.phone == PHONES[0] && *self.should_hang.lock().unwrap() {
            self.hang_started.notify_one();
            std::future::pending::<()>().await;
        }
        let mut attempted = self.attempted.lock().unwrap();
        match (attempted.insert(text.clone()), attempted.len() % 3) {
            (true, 0) => return Err(GatewayError::Unreachable),
            (true, 1) => return Err(GatewayError::RateLimited(Duration::from_millis(10))),
            _ => self.sent.send_modify(|sent| sent.push(text.clone())),
        }
        Ok(())
    }

    async fn wait_for_sent_count(&self, texts: usize) -> Result<()> {
        let mut sent = self.sent.subscribe();
        tokio::time::timeout(Duration::from_secs(30), sent.wait_for(|sent| sent.len() >= texts))
            .await??;
        Ok(())
    }
}

const PHONES: [&str; 3] = ["5550100", "5550101", "5550102"];
const TEXTS_PER_PHONE: usize = 10;

#[tokio::main]
async fn main() -> Result<()> {
    let data = tempfile::tempdir()?;
    let gateway = Arc::new(Gateway { should_hang: Mutex::new(true), ..Gateway::default() });
    let start = async || -> Result<_> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, (stop, shutdown)) = (listener.local_addr()?, oneshot::channel::<()>());
        Ok((
            address,
            stop,
            tokio::spawn(serve(listener, data.path().into(), gateway.clone(), shutdown)),
        ))
    };

    let (address, stop, service) = start().await?;
    send_http_request(address, "POST /texts/0", "invalid recipient").await?;
    for number in 0..TEXTS_PER_PHONE {
        for phone in PHONES {
            send_http_request(address, &format!("POST /texts/{phone}"), &number.to_string())
                .await?;
        }
    }
    gateway.hang_started.notified().await;
    gateway.wait_for_sent_count(2 * TEXTS_PER_PHONE).await?;
    let page = send_http_request(address, "GET /metrics", "").await?;
    print!("{page}");
    assert!(page.contains(r#"nookmq_messages{queue="texts",state="blocked"} 9"#));
    drop(stop);
    assert_eq!(service.await??.interrupted, 1);
    println!("shut down with one text at the gateway and nine behind it");

    *gateway.should_hang.lock().unwrap() = false;
    let (address, stop, service) = start().await?;
    gateway.wait_for_sent_count(3 * TEXTS_PER_PHONE).await?;
    let page = send_http_request(address, "GET /metrics", "").await?;
    assert!(page.contains(r#"nookmq_messages{queue="DLQ.texts",state="ready"} 1"#));
    drop(stop);
    assert_eq!(service.await??.interrupted, 0);

    let mut received = BTreeMap::<String, Vec<usize>>::new();
    for text in gateway.sent.borrow().iter() {
        received.entry(text.phone.clone()).or_default().push(text.body.parse()?);
    }
    for phone in PHONES {
        assert_eq!(received[phone], Vec::from_iter(0..TEXTS_PER_PHONE));
    }
    println!("after a restart, all {} texts were sent once and in order", 3 * TEXTS_PER_PHONE);
    Ok(())
}

/// Sends one HTTP request, and returns the body of a successful response.
async fn send_http_request(address: SocketAddr, request: &str, body: &str) -> Result<String> {
    let request = format!("{request} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    spawn_blocking(move || {
        let (mut socket, mut response) = (TcpStream::connect(address)?, String::new());
        socket.write_all(request.as_bytes())?;
        socket.read_to_string(&mut response)?;
        match response.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.0 2") => Ok(body.to_owned()),
            _ => Err(response.into()),
        }
    })
    .await?
}
