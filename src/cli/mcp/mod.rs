//! `beneath mcp`: the agent tools as a Model Context Protocol server on standard input and output.

mod approval;
mod arguments;
mod call;
mod cancellation;
mod catalog;
mod context;
mod grant;
mod jobs;
mod lacks;
mod log;
mod protocol;
mod queue;
mod reply;
mod roots;
mod server;
mod settings;
mod tools;
mod transport;
mod undo;
mod uri;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use tokio_util::sync::CancellationToken;

use self::grant::Grant;
use self::server::Server;
use self::settings::Settings;
use crate::cli::command_flags::{CommandFlags, GuardFlags};
use crate::cli::policy_flags::PolicyFlags;

#[derive(clap::Args)]
#[command(mut_args = only_with_commands())]
#[command(mut_arg("store", |flag| flag.requires("checkpoints")))]
#[command(mut_arg("exclude", |flag| flag.requires("checkpoints")))]
#[command(after_help = "\
An MCP client starts this itself: name `beneath` as the command in its settings, with `mcp`, the \
directories and the flags as the arguments. Grants, limits and guarantees apply to commands alone.")]
pub(crate) struct Args {
    /// The directories to serve; a relative path in a call starts from the first
    #[arg(value_name = "DIR", required = true)]
    directories: Vec<PathBuf>,
    /// Work in this private copy of the directory, which is made on first use; see `diff` and `apply`
    #[arg(long, value_name = "NAME", conflicts_with = "checkpoints")]
    branch: Option<String>,
    #[command(flatten)]
    settings: Box<Settings>,
    #[command(flatten)]
    policy: PolicyFlags,
}

/// Alone, a flag such as `--read` would look as if it did something for the file tools.
fn only_with_commands() -> impl FnMut(clap::Arg) -> clap::Arg {
    let flags = <CommandFlags as clap::Args>::augment_args(clap::Command::new(""));
    move |flag| match flags.get_arguments().any(|known| known.get_id() == flag.get_id()) {
        true if !GuardFlags::has(flag.get_id()) => flag.requires("allow_commands"),
        _ => flag,
    }
}

pub(crate) fn main(mut args: Args) -> Result<ExitCode, Box<dyn Error>> {
    args.settings.add_profile(args.policy.profile());
    let mut grant = Grant::open(&args.directories, &args.policy)?;
    let _branch = crate::cli::branch::enter(args.branch.as_deref(), &mut grant.sandbox)?;
    if args.settings.checkpoints {
        let flags = &mut args.settings.store;
        flags.store = flags.store.as_deref().map(crate::cli::shell::expand_home);
        // From here on, no tool and no command can reach the store.
        grant.sandbox = flags.open(&grant.sandbox)?.sandbox().clone();
    }
    // Report contradictory flags at startup, not in the first call.
    args.settings.commands.apply(&mut grant.sandbox.shell(""))?;
    let end_of_input = CancellationToken::new();
    let server = Server::new(grant, *args.settings, end_of_input.clone());
    let connection = server.connection();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .max_blocking_threads(queue::THREADS)
        .build()?;
    let served = runtime.block_on(async {
        match server.serve(transport::StdioTransport::start(end_of_input)?).await {
            Ok(session) => drop(session.waiting().await?),
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(ExitCode::SUCCESS)
    });
    // Commands that are still running have been cancelled; this waits until they are gone.
    runtime.shutdown_timeout(Duration::from_secs(5));
    connection.close();
    served
}
