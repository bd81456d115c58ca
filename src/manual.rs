//! The manual, with one module for each page. Start with the [`guide`].
//!
//! These modules contain only documentation, and cannot be imported.

/// Expands to the rustdoc targets of the links between pages.
///
/// A page links to another by reference, and defines the label as a file name for git hosts.
/// Markdown uses the first definition of a label, so these definitions override the page's own.
macro_rules! link_definitions {
    () => {
        "
[amqp]: crate::manual::amqp
[amqp#connection-loss]: crate::manual::amqp#connection-loss
[amqp#forwarding-from-a-local-outbox]: crate::manual::amqp#forwarding-from-a-local-outbox
[amqp#skipped-scenarios]: crate::manual::amqp#skipped-scenarios
[amqp#unsupported-features]: crate::manual::amqp#unsupported-features
[architecture]: crate::manual::architecture
[async]: crate::manual::async_api
[command]: crate::manual::command
[command#export-and-import]: crate::manual::command#export-and-import
[durability]: crate::manual::durability
[durability#backup-and-repair]: crate::manual::durability#backup-and-repair
[durability#memory-and-disk-space]: crate::manual::durability#memory-and-disk-space
[errors]: crate::manual::errors
[errors#failed-commits]: crate::manual::errors#failed-commits
[errors#failed-sends]: crate::manual::errors#failed-sends
[errors#store-errors]: crate::manual::errors#store-errors
[guarantees]: crate::manual::guarantees
[guide]: crate::manual::guide
[guide#capacity-and-back-pressure]: crate::manual::guide#capacity-and-back-pressure
[guide#topics]: crate::manual::guide#topics
[jms]: crate::manual::jms
[operating]: crate::manual::operating
[ordering]: crate::manual::ordering
[ordering#duplicate-detection]: crate::manual::ordering#duplicate-detection
[ordering#last-value-queues]: crate::manual::ordering#last-value-queues
[performance]: crate::manual::performance
[selectors]: crate::manual::selectors
[selectors#errors-and-limits]: crate::manual::selectors#errors-and-limits
[server]: crate::manual::server
[settings]: crate::manual::settings
[settings#limits]: crate::manual::settings#limits
[settings#policies]: crate::manual::settings#policies
[store-format]: crate::manual::store_format
[testing]: crate::manual::testing
[testing#interoperability-tests]: crate::manual::testing#interoperability-tests
[testing#power-loss-and-crashes]: crate::manual::testing#power-loss-and-crashes
[workers]: crate::manual::workers
[workers#async-pools]: crate::manual::workers#async-pools
"
    };
}

/// Declares a module for each page. A page's doctests run only if all of its features are enabled.
macro_rules! declare_pages {
    ($($name:ident: $path:literal $(requires $($feature:literal),+)? $(=> $appendix:expr)?;)*) => {$(
        #[cfg(any(not(doctest), all($($(feature = $feature),+)?)))]
        #[doc = concat!(link_definitions!(), "\n", include_str!(concat!("../", $path)) $(, $appendix)?)]
        pub mod $name {}
    )*};
}

declare_pages! {
    guide: "docs/guide.md";
    guarantees: "docs/guarantees.md";
    errors: "docs/errors.md";
    ordering: "docs/ordering.md";
    selectors: "docs/selectors.md";
    durability: "docs/durability.md";
    async_api: "docs/async.md" requires "async";
    workers: "docs/workers.md" requires "async", "serde";
    settings: "docs/settings.md" requires "serde";
    operating: "docs/operating.md";
    command: "docs/command.md" requires "serde";
    amqp: "docs/amqp.md" requires "amqp";
    server: "docs/server.md" requires "server";
    jms: "docs/jms.md";
    // Rustdoc does not copy image files, so the page's image is hidden and the chart is inlined.
    performance: "docs/performance.md" => concat!(
        "\n<style>img[src='performance.svg'] { display: none; }</style>\n\n## Chart\n\n<div>\n",
        include_str!("../docs/performance.svg"),
        "</div>"
    );
    architecture: "docs/architecture.md";
    store_format: "docs/store-format.md";
    testing: "docs/testing.md";
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
