//! The protocol's requests, and the scheduling of tool calls.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use beneath::tools::{Tools, one_line};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{NotificationContext, RequestContext, RoleServer};
use rmcp::{ErrorData, ServerHandler};
use tokio::sync::Semaphore;

use super::catalog::{CATALOG, Context, Effect, Tool};
use super::grant::Grant;
use super::roots::{Pending, Roots};
use super::{Settings, reply};

/// How many calls of each sort run at once. Each sort has its own queue, so that long commands
/// hold up no read. Changes run one at a time, in the order that they were sent.
const READS: usize = 8;
const CHANGES: usize = 1;
const COMMANDS: usize = 8;
pub(super) const THREADS: usize = READS + CHANGES + COMMANDS;

const SPIN_TIME: Duration = Duration::from_micros(150);

pub(super) struct Server {
    roots: Roots,
    settings: Arc<Settings>,
    read_only: bool,
    reads: Semaphore,
    changes: Semaphore,
    commands: Semaphore,
}

impl Server {
    pub(super) fn new(grant: Grant, settings: Settings) -> Self {
        Self {
            read_only: grant.sandbox.is_read_only(),
            roots: Roots::new(grant),
            settings: Arc::new(settings),
            reads: Semaphore::new(READS),
            changes: Semaphore::new(CHANGES),
            commands: Semaphore::new(COMMANDS),
        }
    }

    /// The queue for a tool's calls, or why this server does not offer it.
    fn queue(&self, tool: &Tool) -> Result<&Semaphore, &'static str> {
        match tool.effect {
            Effect::Reads => Ok(&self.reads),
            Effect::Runs if self.settings.allow_commands => Ok(&self.commands),
            Effect::Runs => Err("the server was started without --allow-commands"),
            _ if self.read_only => Err("the server is read-only"),
            _ => Ok(&self.changes),
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("beneath", env!("CARGO_PKG_VERSION")))
            .with_instructions(
                "File tools confined to the folders that list_allowed_directories names. A relative \
                 path starts from the first of them. Text in square brackets after a result is a \
                 note from the server: if it gives a cursor, repeat the call with that cursor to \
                 get the rest.",
            )
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let offered = CATALOG.iter().filter(|tool| self.queue(tool).is_ok());
        Ok(ListToolsResult::with_all_items(offered.map(Tool::describe).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(tool) = CATALOG.iter().find(|tool| tool.name == call.name) else {
            let name = &call.name[..call.name.floor_char_boundary(128)];
            let message = format!("there is no tool {name:?}; tools/list names them all");
            return Err(ErrorData::invalid_params(message, None));
        };
        let _permit = match self.queue(tool) {
            Ok(queue) => queue.acquire().await,
            Err(why) => {
                return Ok(reply::failure(format!("{} is off: {why}. Tell the user.", tool.name)));
            }
        };
        let grant = match self.roots.grant(&request, call.input_responses.as_ref()).await {
            Ok(grant) => grant,
            Err(Pending::Ask(question)) => return Ok(question.into()),
            Err(Pending::Refuse(why)) => return Ok(reply::failure(why)),
        };
        let cancelled = request.ct.clone();
        let tools = Tools::new(grant.sandbox.clone())
            .max_bytes(self.settings.max_bytes)
            .max_results(self.settings.max_results)
            .stop_when(move || cancelled.is_cancelled());
        let context = Context { tools, grant, settings: self.settings.clone(), request };
        let arguments = call.arguments.unwrap_or_default();
        let work = tokio::task::spawn_blocking(move || match (tool.run)(arguments, &context) {
            Ok(reply) => reply.into(),
            Err(error) => reply::failure(error.to_string()),
        });
        // A small read is over in less time than it takes to put this thread to sleep and wake it.
        let began = Instant::now();
        while !work.is_finished() && began.elapsed() < SPIN_TIME {
            std::thread::yield_now();
        }
        work.await.map_err(|error| ErrorData::internal_error(error.to_string(), None))
    }

    async fn on_roots_list_changed(&self, _: NotificationContext<RoleServer>) {
        self.roots.note_change();
    }
}

/// Clients keep a server's standard error as its log.
pub(super) fn warn(message: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "beneath: {}", one_line(&message.to_string()));
}
