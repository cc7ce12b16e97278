//! Sends each call that the layers let through to a front end, or to one of tonic's services.

use std::{future::ready, rc::Rc, sync::Arc};

use super::{
    control::{self, Control},
    inference,
    layers::Answer,
    method::{Call, Method},
    native,
    pipeline::Pipeline,
    transport::Reply,
};

pub fn route(pipeline: &Rc<Pipeline>, control: &Control, call: Call) -> Answer {
    let Call { method, head, connection, deadline, encoding, body } = call;
    let now = |reply: Reply| -> Answer { Box::pin(ready(Ok(reply))) };
    let leaving = || connection.place.leaving.clone();
    let mut caller = pipeline.caller(body, Arc::clone(&connection.account), deadline);
    caller.intake.messages.encoding = encoding;
    match method {
        Method::Run => Box::pin(native::run(caller)),
        Method::Stream => now(Reply::new(native::stream(caller, leaving()))),
        Method::Infer => Box::pin(inference::infer(caller)),
        Method::StreamInfer => now(inference::stream_infer(caller, leaving())),
        Method::NativeControl => {
            Box::pin(control.native.clone().answer(head.uri, caller.intake, None))
        }
        Method::InferenceControl | Method::InferenceProbe => {
            Box::pin(control.inference.clone().answer(head.uri, caller.intake, None))
        }
        Method::HealthCheck | Method::HealthWatch => {
            let until = (method == Method::HealthWatch).then(leaving);
            Box::pin(control.checks.clone().answer(head.uri, caller.intake, until))
        }
        Method::Reflection | Method::ReflectionAlpha => {
            let service =
                control.reflection[usize::from(method == Method::ReflectionAlpha)].clone();
            now(service.answer_each(head.uri, caller.intake, leaving()))
        }
        Method::Unknown => now(Reply::failure(control::no_method(&head.uri))),
    }
}
