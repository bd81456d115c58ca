//! The commands, with their arguments, output and errors.

pub mod arguments;
mod browse;
mod error;
#[path = "../../../util/escape.rs"]
mod escape;
mod export;
#[cfg(feature = "server")]
mod hash_password;
mod import;
mod list;
pub mod output;
mod progress;
mod redrive;
mod repair;
#[cfg(all(feature = "server", unix))]
mod serve;
mod store;

use arguments::Command;
use error::Result;
use output::Output;
use store::{StoreAccess, run_with_broker};

pub fn run_command(command: Command, output: &mut Output) -> Result {
    match command {
        Command::List { store } => run_with_broker(&store, StoreAccess::ReadOnly, |broker| {
            list::list_queues(broker, output)
        }),
        Command::Browse(arguments) => {
            run_with_broker(&arguments.store, StoreAccess::ReadOnly, |broker| {
                browse::browse_messages(broker, &arguments, output)
            })
        }
        Command::Redrive { store, queue, selector } => {
            run_with_broker(&store, StoreAccess::ReadWrite, |broker| {
                redrive::redrive_messages(broker, &queue, &selector, output)
            })
        }
        Command::Export { store, file } => {
            run_with_broker(&store, StoreAccess::ReadOnly, |broker| {
                export::export_store(broker, &file, output)
            })
        }
        Command::Import { store, file, max_message_mib } => {
            import::import_file(&store, &file, max_message_mib, output)
        }
        #[cfg(all(feature = "server", unix))]
        Command::Serve(arguments) => serve::serve_store(arguments, output),
        #[cfg(feature = "server")]
        Command::HashPassword => hash_password::print_password_hash(output),
        Command::Verify { store } => repair::verify_store(&store, output),
        Command::Salvage { store, new_store } => repair::salvage_store(&store, &new_store, output),
    }
}
