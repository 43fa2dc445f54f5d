//! Messages on standard input and output.
//!
//! rmcp's own transport answers neither text that is not JSON nor an oversized request whose `id`
//! comes last, which leaves a client waiting. It also takes in requests without limit, and has no
//! batches.
//!
//! Writing blocks the runtime's only thread on purpose: while the client reads no results, no new
//! call starts to make more. Input has a thread of its own, so a cancellation still takes effect.

mod frame;
mod input;
mod output;
mod requests;

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{
    ClientJsonRpcMessage as Incoming, ClientRequest, RequestId, ServerJsonRpcMessage as Outgoing,
};
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::input::{Queued, Reader};
use self::requests::Requests;
use super::catalog;

pub(super) struct StdioTransport {
    incoming: mpsc::UnboundedReceiver<Queued>,
    requests: Arc<Requests>,
    /// The unanswered calls of file tools. The session outlasts its input until there are none.
    file_calls: HashSet<RequestId>,
    end_of_input: CancellationToken,
    /// Whether anything has been asked of the client.
    has_asked: bool,
}

impl StdioTransport {
    /// Cancels `end_of_input` once the service has been given the client's last message.
    pub(super) fn start(end_of_input: CancellationToken) -> io::Result<Self> {
        let (sender, incoming) = mpsc::unbounded_channel();
        let requests = Arc::<Requests>::default();
        let reader = Reader::new(sender, requests.clone());
        let read = move || {
            if let Err(error) = reader.run() {
                super::log::warn(format_args!("lost the connection: {error}"));
            }
        };
        std::thread::Builder::new().name("stdin".into()).spawn(read)?;
        Ok(Self { incoming, requests, file_calls: HashSet::new(), end_of_input, has_asked: false })
    }

    fn write(&mut self, mut message: Outgoing) -> io::Result<()> {
        self.has_asked |= matches!(message, Outgoing::Request(_));
        let id = match &mut message {
            Outgoing::Response(response) => Some(&mut response.id),
            Outgoing::Error(error) => error.id.as_mut(),
            _ => None,
        };
        let Some(id) = id else { return output::write(&message, None) };
        self.file_calls.remove(id);
        match self.requests.remove(id) {
            Some(request) if !request.is_cancelled() => {
                *id = request.client_id.clone();
                output::write(&message, request.batch.as_deref())
            }
            _ => Ok(()),
        }
    }
}

impl Transport<RoleServer> for StdioTransport {
    type Error = io::Error;

    fn send(&mut self, message: Outgoing) -> impl Future<Output = io::Result<()>> + Send + 'static {
        std::future::ready(self.write(message).inspect_err(|_| self.incoming.close()))
    }

    async fn receive(&mut self) -> Option<Incoming> {
        while let Some(Queued { message, .. }) = self.incoming.recv().await {
            match &message {
                // Before the handshake, rmcp would end the session over a stray answer.
                Incoming::Response(_) | Incoming::Error(_) if !self.has_asked => continue,
                Incoming::Request(request) if is_file_call(&request.request) => {
                    self.file_calls.insert(request.id.clone());
                }
                _ => {}
            }
            return Some(message);
        }
        self.end_of_input.cancel();
        // After `None`, rmcp gives calls five seconds and then cancels them. To send an answer it
        // must drop this future, so it comes back here after each one.
        if !self.file_calls.is_empty() {
            std::future::pending::<()>().await;
        }
        None
    }

    async fn close(&mut self) -> io::Result<()> {
        self.requests.clear();
        io::stdout().flush()
    }
}

fn is_file_call(request: &ClientRequest) -> bool {
    let ClientRequest::CallToolRequest(call) = request else { return false };
    catalog::find(&call.params.name).is_some_and(|(_, tool)| tool.effect.is_on_files())
}
