//! Asks every call but a probe for the credentials that the server is set to need.

use anyhow::ensure as require;
use http::header::AUTHORIZATION;
use ring::digest::{Digest, SHA256, digest};
use subtle::{Choice, ConstantTimeEq};

use crate::{
    error::{Result, ensure, error},
    server::{method::Call, reload::Current},
};

/// Only digests are kept. They are all of one length, so comparing them shows nothing of a token's.
pub struct Tokens(Vec<Digest>);

impl Tokens {
    /// One token a line. Blank lines, and lines that start with `#`, are passed over.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut digests = Vec::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') {
                require!(
                    line.bytes().all(|byte| byte.is_ascii_graphic()),
                    "line {number} is not a token, which is visible ASCII with no spaces"
                );
                digests.push(digest(&SHA256, line.as_bytes()));
            }
        }
        require!(!digests.is_empty(), "it holds no token");
        Ok(Self(digests))
    }

    fn contains(&self, token: &str) -> bool {
        let shown = digest(&SHA256, token.as_bytes());
        let matches = self.0.iter().map(|known| known.as_ref().ct_eq(shown.as_ref()));
        matches.fold(Choice::from(0), |any, this| any | this).into()
    }
}

pub struct Auth {
    pub tokens: Option<Current<Tokens>>,
    pub needs_certificate: bool,
}

impl Auth {
    pub fn check(&self, call: &Call) -> Result<()> {
        ensure!(
            call.connection.certified || !self.needs_certificate,
            Unauthenticated,
            "this server needs a client certificate"
        );
        let Some(tokens) = &self.tokens else { return Ok(()) };
        let header = call.head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let (_, token) = header
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| {
                error!(Unauthenticated, "this server needs the header authorization: Bearer TOKEN")
            })?;
        ensure!(
            tokens.read().contains(token.trim()),
            Unauthenticated,
            "the bearer token is not valid"
        );
        Ok(())
    }
}
