//! Messages on standard input and output.
//!
//! rmcp's own transport answers neither text that is not JSON nor an oversized request whose `id`
//! comes last, which leaves a client waiting. It also takes in requests without limit.

use std::io::{self, BufReader, Write};
use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{
    ClientJsonRpcMessage as Incoming, ErrorData, GetExtensions, RequestId,
    ServerJsonRpcMessage as Outgoing,
};
use rmcp::transport::Transport;
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc};

use super::frame::{self, Frame};

/// The memory for requests that have not been answered yet, and what each takes besides its text.
const PENDING_BYTES: usize = 128 << 20;
const OVERHEAD: usize = 16 << 10;

pub(super) struct Stdio {
    incoming: mpsc::Receiver<Incoming>,
    /// Whether anything has been asked of the client.
    has_asked: bool,
}

impl Stdio {
    pub(super) fn start() -> io::Result<Self> {
        let (sender, incoming) = mpsc::channel(2);
        let read = move || {
            if let Err(error) = read_all(&sender) {
                super::server::warn(format_args!("lost the connection: {error}"));
            }
        };
        std::thread::Builder::new().name("stdin".into()).spawn(read)?;
        Ok(Self { incoming, has_asked: false })
    }
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    /// It blocks on purpose: while the client reads no results, no new call starts to make more.
    fn send(&mut self, message: Outgoing) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.has_asked |= matches!(message, Outgoing::Request(_));
        std::future::ready(write(&message).inspect_err(|_| self.incoming.close()))
    }

    async fn receive(&mut self) -> Option<Incoming> {
        loop {
            match self.incoming.recv().await? {
                // Before the handshake, rmcp would end the session over a stray answer.
                Incoming::Response(_) | Incoming::Error(_) if !self.has_asked => {}
                message => return Some(message),
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

fn write(message: &Outgoing) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    let mut output = io::stdout().lock();
    output.write_all(&line)?;
    output.flush()
}

fn read_all(service: &mpsc::Sender<Incoming>) -> io::Result<()> {
    let mut input = BufReader::with_capacity(64 << 10, io::stdin().lock());
    let pending = Arc::new(Semaphore::new(PENDING_BYTES));
    while let Some(frame) = Frame::read(&mut input)? {
        if frame.text() == Some(b"") {
            continue;
        }
        let message = match admit(&frame, &pending) {
            Ok(message) => message,
            Err(error) => match refuse(&frame, error)? {
                Some(message) => message,
                None => continue,
            },
        };
        let Ok(()) = service.blocking_send(message) else { break };
    }
    Ok(())
}

fn admit(frame: &Frame, pending: &Arc<Semaphore>) -> Result<Incoming, ErrorData> {
    let invalid = |why: String| ErrorData::invalid_request(why, None);
    let text = frame.text().ok_or_else(|| {
        invalid(format!(
            "the message is over the limit of {} MiB or {} JSON values. Send the work in parts.",
            frame::MAX_LEN >> 20,
            frame::MAX_VALUES
        ))
    })?;
    let not_json_rpc = || invalid("the message is not one JSON-RPC 2.0 message of MCP".into());
    let mut message = serde_json::from_slice(text).map_err(|error| match error.is_data() {
        true => not_json_rpc(),
        false => ErrorData::parse_error(format!("the message is not JSON: {error}"), None),
    })?;
    match &mut message {
        Incoming::Request(request) => {
            let weight = u32::try_from(frame.memory_size() + OVERHEAD).unwrap_or(u32::MAX);
            let room = pending.clone().try_acquire_many_owned(weight).map_err(|_| {
                invalid("too many requests are waiting. Send it again after some answers.".into())
            })?;
            // It goes with the request's context, and so is given back when the call ends.
            request.request.extensions_mut().insert(Arc::new(room));
        }
        // A request whose `id` is of the wrong type parses as a notification.
        Incoming::Notification(_) if frame.outline().get("id").is_some() => {
            return Err(not_json_rpc());
        }
        _ => {}
    }
    Ok(message)
}

/// Tells whoever waits for `frame` of the error. That is the service if the frame was an answer.
fn refuse(frame: &Frame, error: ErrorData) -> io::Result<Option<Incoming>> {
    let outline = frame.outline();
    let has = |key| outline.get(key).is_some();
    let id = outline.get("id").and_then(|id| RequestId::deserialize(id).ok());
    if !has("method") && (has("result") || has("error")) {
        return Ok(Some(Incoming::error(error, id)));
    }
    if !outline["method"].is_string() || has("id") {
        write(&Outgoing::error(error, id))?;
    }
    Ok(None)
}
