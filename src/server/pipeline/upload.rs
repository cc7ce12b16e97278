//! A request whose chunked inputs are still arriving.

use std::sync::Arc;

use bytes::Bytes;

use super::{Held, deposit::Deposit};
use crate::{
    engine::Request,
    error::{Result, ensure, error},
    memory::{Buffer, Pool},
};

/// Its memory is dropped before its reservation.
pub struct Upload {
    request: Request,
    /// In order of position.
    inputs: Vec<Arriving>,
    missing_bytes: usize,
    held: Held,
    deposit: Option<Deposit>,
    /// With the deposit.
    reserved_bytes: u64,
}

struct Arriving {
    position: usize,
    buffer: Buffer,
    filled: usize,
}

impl Upload {
    /// The bytes that [`Upload::new`] allocates.
    pub(super) fn bytes(request: &Request, chunked: &[usize]) -> u64 {
        chunked.iter().fold(0, |sum, &at| sum.saturating_add(request.inputs[at].spec.bytes()))
    }

    pub(super) fn new(
        request: Request,
        chunked: &[usize],
        mut held: Held,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let arriving = |&position: &usize| {
            Ok(Arriving {
                position,
                buffer: pool.take(request.inputs[position].spec.bytes() as usize)?,
                filled: 0,
            })
        };
        let inputs = chunked.iter().map(arriving).collect::<Result<_>>()?;
        let missing_bytes = Self::bytes(&request, chunked) as usize;
        let reserved_bytes = held.reservation.bytes();
        let deposit = Deposit::take(&mut held.reservation, held.input_bytes);
        Ok(Self { missing_bytes, request, inputs, held, deposit, reserved_bytes })
    }

    /// Where the next `bytes` of an input go. They count as having come.
    pub fn place(&mut self, tensor: u32, bytes: usize) -> Result<&mut [u8]> {
        let op = self.request.work.label().name;
        let Ok(at) = self.inputs.binary_search_by_key(&(tensor as usize), |input| input.position)
        else {
            return Err(error!(
                BadRequest,
                "{op}: a chunk came for input {tensor}, which is not marked chunked"
            ));
        };
        let Arriving { buffer, filled, .. } = &mut self.inputs[at];
        let (start, end, needed) = (*filled, *filled + bytes, buffer.len());
        ensure!(
            end <= needed,
            BadTensor,
            "{op}: input {tensor} needs {needed} bytes, but its chunks have brought {end}"
        );
        *filled = end;
        self.missing_bytes -= bytes;
        Ok(&mut buffer[start..end])
    }

    /// Keeps the room for its result however slow it is, or fails if that has gone and cannot be had now.
    pub fn keep_room(&mut self) -> Result<()> {
        if let Some(deposit) = self.deposit.take() {
            deposit.redeem(&mut self.held.reservation);
        }
        self.held.reservation.try_hold(self.reserved_bytes)
    }

    pub fn missing_bytes(&self) -> u64 {
        self.missing_bytes as u64
    }

    /// The request with its bytes, or an error that names the first input that lacks some.
    pub fn finish(mut self) -> Result<(Request, Held)> {
        for Arriving { position, buffer, filled } in self.inputs {
            let (op, needed) = (self.request.work.label().name, buffer.len());
            ensure!(
                filled == needed,
                BadTensor,
                "{op}: input {position} needs {needed} bytes, but the stream ended after {filled}"
            );
            self.request.inputs[position].data = Bytes::from_owner(buffer);
        }
        if let Some(deposit) = self.deposit {
            // If it has lapsed, planning asks for the room again.
            deposit.redeem(&mut self.held.reservation);
        }
        Ok((self.request, self.held))
    }
}
