//! Sends each call that the layers let through to its handler.

use std::{future::ready, rc::Rc};

use tonic::Status;

use super::{
    inference,
    layers::{Answer, Intake},
    local::Local,
    method::{Call, Method},
    native,
    standard::Standard,
    transport::Reply,
};
use crate::error::quoted;

pub fn route(local: &Rc<Local>, standard: &Standard, call: Call<Intake>) -> Answer {
    let now = |reply: Reply| -> Answer { Box::pin(ready(Ok(reply))) };
    let local = Rc::clone(local);
    match call.method {
        Method::Run => Box::pin(native::run(local, call.body, call.deadline)),
        Method::Stream => now(Reply::new(native::stream(
            local,
            call.body,
            call.deadline,
            call.link.leaving.clone(),
        ))),
        Method::Describe => Box::pin(native::describe(local, call.body)),
        Method::RegisterRegion => Box::pin(native::register_region(local, call.body)),
        Method::UnregisterRegion => Box::pin(native::unregister_region(local, call.body)),
        Method::Infer => Box::pin(inference::infer(local, call.body, call.deadline)),
        Method::StreamInfer => {
            now(inference::stream_infer(local, call.body, call.deadline, call.link.leaving.clone()))
        }
        Method::InferenceControl(method) => {
            Box::pin(inference::control(local, method, standard.is_serving(), call.body))
        }
        Method::HealthCheck | Method::HealthWatch => Box::pin(standard.health(call)),
        Method::Reflection | Method::ReflectionAlpha => now(standard.reflect(call)),
        Method::Unknown => {
            let path = quoted(call.head.uri.path());
            now(Reply::failure(Status::unimplemented(format!("there is no method {path}"))))
        }
    }
}
