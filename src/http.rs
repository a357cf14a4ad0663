//! `/metrics`, `/healthz` and `/readyz`, on a thread of their own so that no client can delay events.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};
use crate::metrics::{self, METRICS};

const MAX_CLIENTS: usize = 256;
const CLIENT_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Settings {
    pub address: String,
    /// Without it, a taken address is only a warning: a standby may share the host.
    pub required: bool,
}

pub fn start(settings: &Settings) -> Result<()> {
    let listener = match std::net::TcpListener::bind(&settings.address) {
        Ok(listener) => listener,
        Err(error) => {
            let complaint = format!(
                "cannot serve metrics on {}: {error}. Set WALPOST_HTTP_ADDR to another host:port, or off",
                settings.address
            );
            if settings.required {
                return Err(Error::settings(complaint));
            }
            tracing::warn!("{complaint}");
            return Ok(());
        }
    };
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new()
        .name("http".to_owned())
        .spawn(move || runtime.block_on(serve(listener)))?;
    // This runs on the relay's thread, which is what it vouches for.
    tokio::spawn(async {
        loop {
            METRICS.heartbeat.store(metrics::now(), Relaxed);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    Ok(())
}

async fn serve(listener: std::net::TcpListener) -> std::io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let places = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request: hyper::Request<_>| {
                std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
            });
            let mut http = hyper::server::conn::http1::Builder::new();
            let exchange = http
                .keep_alive(false)
                .max_buf_size(16 * 1024)
                .serve_connection(TokioIo::new(client), service);
            let _ = tokio::time::timeout(CLIENT_DEADLINE, exchange).await;
            drop(place);
        });
    }
    Ok(())
}

fn answer(path: &str) -> Response<String> {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let (status, content_type, body) = match path {
        "/metrics" => (StatusCode::OK, OPEN_METRICS, METRICS.render()),
        "/healthz" if !METRICS.is_alive() => {
            (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "stuck\n".into())
        }
        "/readyz" if !METRICS.is_ready() => {
            (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not connected to Postgres\n".into())
        }
        "/healthz" | "/readyz" => (StatusCode::OK, "text/plain", "ok\n".into()),
        _ => (StatusCode::NOT_FOUND, "text/plain", "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
