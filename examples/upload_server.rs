//! A multi-tenant file server: `upload_server DATA_DIR QUOTA_BYTES [ADDRESS]`.
//!
//! Each directory in `DATA_DIR` is a tenant. `PUT`, `GET` and `DELETE /TENANT/PATH` store, fetch and
//! remove a file, and `GET /TENANT` gives the bytes in use. Paths go to the sandbox just as they come.
//! It checks nobody's identity: put it behind something that does.

use std::collections::HashMap;
use std::io::{self, SeekFrom};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use beneath::tokio::Sandbox;
use beneath::{ErrorKind, Policy};
use futures_util::TryStreamExt;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

#[derive(Clone)]
struct Tenants(Arc<HashMap<String, Sandbox>>);

impl Tenants {
    fn get(&self, name: &str) -> Result<&Sandbox, Failure> {
        self.0.get(name).ok_or(Failure(StatusCode::NOT_FOUND, "no such tenant".into()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (data, quota, address) = match &*arguments {
        [data, quota] => (data, quota, "127.0.0.1:8080"),
        [data, quota, address] => (data, quota, &**address),
        _ => return Err("usage: upload_server DATA_DIR QUOTA_BYTES [ADDRESS]".into()),
    };
    let policy = Policy::new().max_usage(quota.parse()?);
    let mut tenants = HashMap::new();
    for entry in beneath::Sandbox::new(data)?.read_dir(".")? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().filter(|_| entry.file_type().is_dir()) {
            let tenant = entry.subdir()?.strict().restrict(policy.clone())?;
            tenants.insert(name.to_owned(), Sandbox::from(tenant));
        }
    }
    let routes = Router::new()
        .route("/{tenant}", get(usage))
        .route("/{tenant}/{*path}", get(download).put(upload).delete(remove))
        .with_state(Tenants(Arc::new(tenants)));
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}

async fn usage(
    State(tenants): State<Tenants>,
    Path(tenant): Path<String>,
) -> Result<String, Failure> {
    Ok(tenants.get(&tenant)?.usage().unwrap_or_default().to_string())
}

/// If the connection drops or the quota runs out, the file is dropped, and the old one stays.
async fn upload(
    State(tenants): State<Tenants>,
    Path((tenant, path)): Path<(String, String)>,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode, Failure> {
    let tenant = tenants.get(&tenant)?;
    if let Some((parent, _)) = path.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
        tenant.create_dir_all(parent).await?;
    }
    let mut file = tenant.create_atomic(&path).await?;
    let mut chunks = body.into_data_stream();
    let broken = |error: axum::Error| Failure(StatusCode::BAD_REQUEST, error.to_string());
    while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
        file.write_all(&chunk).await?;
    }
    if headers.get(header::IF_NONE_MATCH).is_some_and(|tags| tags == "*") {
        file.commit_noreplace().await.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Failure(StatusCode::PRECONDITION_FAILED, error.to_string()),
            _ => error.into(),
        })?;
    } else {
        file.commit().await?;
    }
    Ok(StatusCode::CREATED)
}

async fn download(
    State(tenants): State<Tenants>,
    Path((tenant, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let mut file = tenants.get(&tenant)?.open(&path).await?;
    let metadata = file.metadata().await?;
    if !metadata.is_file() {
        return Err(Failure(StatusCode::CONFLICT, "it is a directory".into()));
    }
    let size = metadata.len();
    // A server may answer a malformed header, or one with several ranges, with the whole file.
    let range = headers
        .get(header::RANGE)
        .and_then(|text| http_range_header::parse_range_header(text.to_str().ok()?).ok())
        .filter(|parsed| parsed.ranges.len() == 1)
        .map(|parsed| parsed.validate(size).ok()?.pop().filter(|range| *range.start() < size));
    let response = Response::builder()
        .header(header::ACCEPT_RANGES, "bytes")
        // A tenant's file must not run as a page of this site.
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    let (response, len) = match range {
        None => (response, size),
        Some(None) => {
            let unsatisfied = response.status(StatusCode::RANGE_NOT_SATISFIABLE);
            (unsatisfied.header(header::CONTENT_RANGE, format!("bytes */{size}")), 0)
        }
        Some(Some(range)) => {
            let (first, last) = range.into_inner();
            file.seek(SeekFrom::Start(first)).await?;
            let partial = response.status(StatusCode::PARTIAL_CONTENT);
            (
                partial.header(header::CONTENT_RANGE, format!("bytes {first}-{last}/{size}")),
                last - first + 1,
            )
        }
    };
    let body = Body::from_stream(ReaderStream::with_capacity(file.take(len), 64 << 10));
    Ok(response.header(header::CONTENT_LENGTH, len).body(body).map_err(io::Error::other)?)
}

async fn remove(
    State(tenants): State<Tenants>,
    Path((tenant, path)): Path<(String, String)>,
) -> Result<StatusCode, Failure> {
    let tenant = tenants.get(&tenant)?;
    match tenant.remove_file(&path).await {
        Err(error) if error.kind() == ErrorKind::IsADirectory => tenant.remove_dir(&path).await?,
        removed => removed?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// A sandbox's messages name only the caller's own path, so they can go to the client.
struct Failure(StatusCode, String);

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let status = match error.kind() {
            NotFound => StatusCode::NOT_FOUND,
            PermissionDenied => StatusCode::FORBIDDEN,
            InvalidInput | InvalidFilename => StatusCode::BAD_REQUEST,
            AlreadyExists | DirectoryNotEmpty | IsADirectory | NotADirectory => {
                StatusCode::CONFLICT
            }
            QuotaExceeded | StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl From<beneath::Error> for Failure {
    fn from(error: beneath::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}
