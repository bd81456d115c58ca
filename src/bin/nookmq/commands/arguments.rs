//! The command-line arguments. `clap` generates the help text from the doc comments.

use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};
use nookmq::{Queue, QueueName};

const EXIT_CODES: &str = "\
Exit codes:
  0    success
  1    any other failure
  2    invalid arguments or selector
  3    the store is locked by another process
  4    the store is corrupt
  5    the store, file, queue or subscription was not found
  6    a line could not be imported
  141  the output pipe was closed";

/// Inspects, repairs, exports and imports a nookmq store that no process has open.
#[derive(Parser)]
#[command(name = "nookmq", version, after_help = EXIT_CODES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,

    /// Print results and errors as JSON, one object per line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the queues and durable subscriptions, with their depths
    List {
        /// The store directory
        store: PathBuf,
    },

    /// Show the messages of a queue or subscription, without consuming them
    Browse(BrowseArguments),

    /// Move dead letters back to their original queues
    Redrive {
        /// The store directory
        store: PathBuf,
        /// The dead-letter queue, such as DLQ.orders
        queue: Queue,
        /// Move only messages that match this selector, such as "tier = 'vip'"
        #[arg(short, long, default_value = "", hide_default_value = true)]
        selector: String,
    },

    /// Write the store's content as JSON Lines
    Export {
        /// The store directory
        store: PathBuf,
        /// A file that does not exist yet, or - for standard output
        #[arg(default_value = "-")]
        file: PathBuf,
    },

    /// Add an export to a store, creating the store if it does not exist
    Import {
        /// The store directory
        store: PathBuf,
        /// The export file, or - for standard input
        file: PathBuf,
        /// The maximum message size, in MiB
        #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1024))]
        max_message_mib: u16,
    },

    /// Check every record and message body, without modifying the store
    Verify {
        /// The store directory
        store: PathBuf,
    },

    /// Copy the readable entries of a corrupt store into a new directory
    Salvage {
        /// The directory of the corrupt store, which is not modified
        store: PathBuf,
        /// A new or empty directory
        new_store: PathBuf,
    },

    /// Serve a store to AMQP 1.0 clients until SIGTERM or SIGINT
    #[cfg(all(feature = "server", unix))]
    Serve(super::serve::ServeArguments),

    /// Read a password from standard input, and print its hash for a settings file
    #[cfg(feature = "server")]
    HashPassword,
}

#[derive(Args)]
pub struct BrowseArguments {
    /// The store directory
    pub store: PathBuf,
    /// The queue's name
    #[arg(required_unless_present = "subscription", conflicts_with_all = ["subscription", "client_id"])]
    queue: Option<Queue>,
    /// Browse the durable subscription of this name instead
    #[arg(long, value_name = "NAME")]
    subscription: Option<String>,
    /// The subscription's client id, if it has one
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Show only messages that match this selector, such as "tier = 'vip'"
    #[arg(short, long, default_value = "", hide_default_value = true)]
    pub selector: String,
    /// Show at most this many messages
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
}

/// Returns whether `path` is `-`, which denotes standard input or output.
pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

impl BrowseArguments {
    pub fn get_queue_name(&self) -> QueueName {
        match &self.queue {
            Some(queue) => queue.into(),
            None => QueueName::durable(
                self.client_id.as_deref(),
                self.subscription.as_deref().unwrap_or_default(),
            ),
        }
    }
}
