//! The requests that have been read and not yet answered.
//!
//! The service sees each under a serial number instead of the client's id, and never sees a
//! cancellation. So it answers every request exactly once, even if the client reuses an id.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rmcp::model::{ClientRequest, GetExtensions, JsonRpcRequest, RequestId};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::output::Batch;

#[derive(Default)]
pub(super) struct Requests(Mutex<Table>);

#[derive(Default)]
struct Table {
    last_serial: i64,
    by_serial: HashMap<RequestId, PendingRequest>,
}

pub(super) struct PendingRequest {
    pub(super) client_id: RequestId,
    pub(super) batch: Option<Arc<Batch>>,
    /// Only a tool call can be cancelled. Other requests are answered at once.
    cancellation: Option<CancellationToken>,
    _memory: OwnedSemaphorePermit,
}

impl PendingRequest {
    pub(super) fn is_cancelled(&self) -> bool {
        self.cancellation.as_ref().is_some_and(CancellationToken::is_cancelled)
    }
}

impl Requests {
    /// Replaces the request's id, and puts a [`CancellationToken`] in a tool call's extensions.
    pub(super) fn insert(
        &self,
        message: &mut JsonRpcRequest<ClientRequest>,
        batch: Option<Arc<Batch>>,
        memory: OwnedSemaphorePermit,
    ) {
        let is_call = matches!(message.request, ClientRequest::CallToolRequest(_));
        let cancellation = is_call.then(CancellationToken::new);
        if let Some(token) = &cancellation {
            message.request.extensions_mut().insert(token.clone());
        }
        let mut table = self.lock();
        table.last_serial += 1;
        let client_id = std::mem::replace(&mut message.id, RequestId::Number(table.last_serial));
        let request = PendingRequest { client_id, batch, cancellation, _memory: memory };
        table.by_serial.insert(message.id.clone(), request);
    }

    pub(super) fn cancel(&self, client_id: &RequestId) {
        let table = self.lock();
        let named = table.by_serial.values().filter(|request| request.client_id == *client_id);
        named.flat_map(|request| &request.cancellation).for_each(CancellationToken::cancel);
    }

    pub(super) fn remove(&self, serial: &RequestId) -> Option<PendingRequest> {
        self.lock().by_serial.remove(serial)
    }

    /// Gives up on the rest, which sends the answers that their batches already have.
    pub(super) fn clear(&self) {
        let abandoned = std::mem::take(&mut self.lock().by_serial);
        drop(abandoned);
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
