//! Serves `/metrics` over HTTP/1.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{net::TcpListener, sync::Semaphore, time};

use super::ACCEPT_PAUSE;
use crate::{memory::Budget, metrics};

const MAX_SCRAPES: usize = 32;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, recorder: PrometheusHandle, budget: Arc<Budget>) {
    let room = Arc::new(Semaphore::new(MAX_SCRAPES));
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (recorder, budget) = (recorder.clone(), Arc::clone(&budget));
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(page(&request, &recorder, &budget)))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            // A scraper that fails or stalls only loses its own scrape.
            let _ = time::timeout(SCRAPE_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

fn page<B>(
    request: &Request<B>,
    recorder: &PrometheusHandle,
    budget: &Budget,
) -> Response<Full<Bytes>> {
    if request.uri().path() != "/metrics" {
        let mut response = Response::new("the metrics are at /metrics\n".into());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    metrics::set_memory(budget.reserved(), budget.limit());
    let mut response = Response::new(recorder.render().into());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}
