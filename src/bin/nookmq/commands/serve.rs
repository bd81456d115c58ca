//! The `serve` command.

use std::io;
use std::path::PathBuf;

use clap::Args;
use nookmq::{Server, ServerSettings};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::error::{CommandError, ExitStatus, Result};
use super::output::Output;

#[derive(Args)]
pub struct ServeArguments {
    /// The store directory, which is created if it does not exist, or mem:// to serve from memory
    store: PathBuf,
    /// Listen on amqp://HOST:PORT, amqps://HOST:PORT or unix://PATH; port 0 selects a free port
    #[arg(long, value_name = "URL")]
    listen: Vec<String>,
    /// A TOML or JSON file with the tables `broker` and `server`
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Accept TCP clients without credentials
    #[arg(long)]
    allow_anonymous: bool,
    /// Allow an amqp:// listener on an address that is not loopback
    #[arg(long)]
    allow_plaintext: bool,
}

/// Serves the store until the process receives SIGTERM or SIGINT.
pub fn serve_store(arguments: ServeArguments, output: &mut Output) -> Result {
    let create_signal_error = |error: io::Error| {
        CommandError::new(ExitStatus::Failed, format!("cannot handle signals: {error}"))
    };
    let mut signals = Signals::new([SIGTERM, SIGINT]).map_err(create_signal_error)?;
    // The usual soft limit of 1,024 descriptors is below the limit on connections. If it cannot be
    // raised, further clients wait in the listener's backlog.
    _ = rlimit::increase_nofile_limit(u64::MAX);

    let settings = arguments.settings.map(ServerSettings::from_file).transpose()?;
    let (broker_settings, server_settings) = settings.unwrap_or_default();
    let broker = match arguments.store.to_str() {
        Some("mem://") => broker_settings.in_memory()?,
        Some(url) if url.contains("://") => {
            let reason = "the store must be a directory or mem://, got another URL";
            return Err(CommandError::new(ExitStatus::Usage, reason));
        }
        _ => broker_settings.open(&arguments.store)?,
    };
    let mut builder = Server::builder(&broker).settings(server_settings);
    for url in arguments.listen {
        builder = builder.listen(url);
    }
    if arguments.allow_anonymous {
        builder = builder.allow_anonymous();
    }
    if arguments.allow_plaintext {
        builder = builder.allow_plaintext();
    }
    let server = builder.start()?;
    for url in server.urls() {
        output.print_result(&json!({ "listening": url }), || [format!("listening on {url}")])?;
    }
    output.flush()?;

    signals.forever().next();
    server.shutdown();
    Ok(broker.close()?)
}
