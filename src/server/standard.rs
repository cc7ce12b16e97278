//! Health and reflection. tonic answers them, one message at a time, so that their bodies are read
//! under the same bounds as any other and end when their connection is leaving.

use std::{
    convert::Infallible,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, Uri};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use tonic::{Status, body::Body};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::{
    layers::Intake,
    method::{Call, Method, SERVICE_NAME},
    transport::{Link, Reply},
    wire::{frames, proto},
};
use crate::error::{Error, Result, error};

/// The name under which health says only whether a restart is needed.
const LIVENESS: &str = "liveness";

type Generated = BoxCloneSyncService<Request<Full<Bytes>>, Response<Body>, Infallible>;

#[derive(Clone)]
pub struct Standard {
    serving: Arc<AtomicBool>,
    dead: Arc<AtomicBool>,
    reporter: HealthReporter,
    health: Generated,
    reflection: Generated,
    reflection_alpha: Generated,
}

impl Standard {
    pub async fn new() -> Result<Self, tonic_reflection::server::Error> {
        let reflection = || {
            [
                proto::DESCRIPTORS,
                tonic_health::pb::FILE_DESCRIPTOR_SET,
                tonic_types::pb::FILE_DESCRIPTOR_SET,
            ]
            .into_iter()
            .fold(tonic_reflection::server::Builder::configure(), |builder, set| {
                builder.register_encoded_file_descriptor_set(set)
            })
        };
        let reporter = HealthReporter::new();
        reporter.set_service_status(LIVENESS, ServingStatus::Serving).await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()));
        Ok(Self {
            serving: Arc::default(),
            dead: Arc::default(),
            reporter,
            health: Generated::new(health),
            reflection: Generated::new(reflection().build_v1()?),
            reflection_alpha: Generated::new(reflection().build_v1alpha()?),
        })
    }

    pub fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Acquire)
    }

    /// Neither files nor a drain have any bearing on it.
    pub fn is_live(&self) -> bool {
        !self.dead.load(Ordering::Acquire)
    }

    /// For a fault that only a restart mends.
    pub async fn report_dead(&self) {
        self.dead.store(true, Ordering::Release);
        self.reporter.set_service_status(LIVENESS, ServingStatus::NotServing).await;
        self.report(false).await;
    }

    pub async fn report(&self, serving: bool) {
        self.serving.store(serving, Ordering::Release);
        let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        // The empty name stands for the whole server.
        for name in ["", SERVICE_NAME, super::inference::SERVICE_NAME] {
            self.reporter.set_service_status(name, status).await;
        }
    }

    pub fn health(&self, call: Call<Intake>) -> impl Future<Output = Result<Reply>> + use<> {
        let (service, Call { method, head, link, body, .. }) = (self.health.clone(), call);
        let uri = head.uri;
        async move {
            let body = match ask(service, uri, &body.only_control().await?).await {
                Ok(body) => body,
                Err(status) => return Ok(Reply::failure(status)),
            };
            Ok(match method {
                Method::HealthWatch => Reply::new(StreamBody::new(until_leaving(body, link))),
                _ => Reply::new(body),
            })
        }
    }

    pub fn reflect(&self, call: Call<Intake>) -> Reply {
        let alpha = call.method == Method::ReflectionAlpha;
        let service = if alpha { &self.reflection_alpha } else { &self.reflection }.clone();
        let state = (service, call.head.uri, call.link, call.body);
        let answers = stream::try_unfold(state, async |(service, uri, link, mut intake)| {
            link.leaving
                .run_until_cancelled(intake.messages.arrival())
                .await
                .ok_or_else(leaving)??;
            let Some(length) = intake.messages.next_length(0).await? else { return Ok(None) };
            let body = ask(service.clone(), uri.clone(), &intake.control(length).await?).await?;
            let answer = body.collect().await?;
            answer.trailers().map_or(Ok(()), check)?;
            Ok::<_, Status>(Some((answer.to_bytes(), (service, uri, link, intake))))
        });
        Reply::new(StreamBody::new(answers.map_ok(Frame::data)))
    }
}

fn leaving() -> Error {
    error!(ShuttingDown, "the server is closing this connection")
}

async fn ask(service: Generated, uri: Uri, message: &[u8]) -> Result<Body, Status> {
    let mut request = Request::new(Full::new(frames::framed(message)));
    *request.uri_mut() = uri;
    let Ok(response) = service.oneshot(request).await;
    check(response.headers())?;
    Ok(response.into_body())
}

/// tonic's own failures lose their text, which can quote the caller's at any length.
fn check(headers: &http::HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(headers).map(|status| status.code()) {
        None | Some(tonic::Code::Ok) => Ok(()),
        Some(tonic::Code::NotFound) => Err(error!(NotFound, "that name is not known").into()),
        Some(_) => Err(error!(BadRequest, "the message is not one that this method takes").into()),
    }
}

/// The body's frames, and then a status as soon as the connection is leaving and none is ready.
fn until_leaving(
    body: Body,
    link: Rc<Link>,
) -> impl futures_util::Stream<Item = Result<Frame<Bytes>, Status>> {
    stream::unfold((BodyStream::new(body), link), async |(mut frames, link)| {
        let frame = tokio::select! {
            biased;
            frame = frames.next() => frame?,
            () = link.leaving.cancelled() => Err(leaving().into()),
        };
        Some((frame, (frames, link)))
    })
}
