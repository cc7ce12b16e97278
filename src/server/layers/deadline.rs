//! Holds a call to its `grpc-timeout`. Dropping the handler abandons its job, and the transport
//! keeps the same deadline while the reply streams.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Answer, Next, refuse};
use crate::{
    error::error,
    server::{
        method::Call,
        transport::{Reply, deadline_passed},
    },
};

pub fn enforce(mut call: Call, next: &mut impl Next) -> Answer {
    let Some(header) = call.head.headers.get("grpc-timeout") else { return next.call(call) };
    let Some(timeout) = header.to_str().ok().and_then(parse) else {
        return refuse(error!(BadRequest, "grpc-timeout must be up to 8 digits and a unit"));
    };
    let deadline = Instant::now() + timeout;
    call.deadline = Some(deadline);
    let answer = next.call(call);
    Box::pin(async move {
        if deadline <= Instant::now() {
            return Err(deadline_passed());
        }
        let answer = timeout_at(deadline, answer).await;
        let mut reply = answer.unwrap_or_else(|_| Ok(Reply::failure(deadline_passed())))?;
        reply.deadline = Some(deadline);
        Ok(reply)
    })
}

fn parse(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let count: u32 = digits.parse().ok().filter(|_| digits.len() <= 8)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_grpc_defines_them() {
        assert_eq!(parse("1500m"), Some(Duration::from_millis(1500)));
        assert_eq!(parse("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        assert_eq!(["", "S", "5", "-1S", "1s", "123456789n"].map(parse), [None; 6]);
    }
}
