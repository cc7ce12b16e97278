//! Tables that stay on a GPU. A batch finds one by the address of its host copy, and reads it there.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{channel::Channel, driver::DeviceMemory, gpu::Gpu, image::SLOT_ALIGN};
use crate::error::Result;

/// It must be dropped before the host bytes that it is a copy of are freed or changed.
pub struct Placement {
    gpu: Arc<Gpu>,
    host_address: usize,
    /// The lock only makes the handle shareable.
    _memory: Mutex<DeviceMemory>,
}

impl Gpu {
    pub fn place(self: &Arc<Self>, bytes: &[u8]) -> Result<Placement> {
        self.check_healthy()?;
        let upload = || {
            self.context.enter()?;
            // The kernel may read a whole aligned word past the last byte.
            let padded = (bytes.len() as u64 + 1).next_multiple_of(SLOT_ALIGN);
            let memory = DeviceMemory::new(&self.context, padded)?;
            Channel::new(&self.context)?.store(bytes, &memory).map(|()| memory)
        };
        let memory = self.guard(upload())?;
        let host_address = bytes.as_ptr() as usize;
        self.placed.write().insert(host_address, memory.start());
        Ok(Placement { gpu: Arc::clone(self), host_address, _memory: Mutex::new(memory) })
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.gpu.placed.write().remove(&self.host_address);
    }
}
