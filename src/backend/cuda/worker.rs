//! One of a GPU's workers: turns a batch into one upload, one launch and one download.

use std::{sync::Arc, time::Duration};

use super::{
    channel::{Channel, WINDOW_BYTES},
    driver::DeviceMemory,
    gpu::{Gpu, unusable},
    image::{Image, Tuning},
};
use crate::{
    backend::{Task, Work, Worker},
    error::{Result, ensure},
    metrics::TransferMetrics,
};

/// Allocating stalls the whole device, so a worker keeps its memory between batches, up to this.
const KEPT_BYTES: u64 = 256 << 20;

pub struct GpuWorker {
    gpu: Arc<Gpu>,
    channel: Channel,
    memory: Option<DeviceMemory>,
    transfers: TransferMetrics,
}

impl GpuWorker {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let channel = gpu.context.enter().and_then(|()| Channel::new(&gpu.context));
        let channel = channel.map_err(|cause| unusable(gpu.ordinal, cause))?;
        let transfers = TransferMetrics::register();
        Ok(Self { gpu: Arc::clone(gpu), channel, memory: None, transfers })
    }

    /// Runs a batch, and returns it as it then stands on the device, for timing.
    pub fn run_resident<'a>(&'a mut self, batch: &'a [Work<Tuning>]) -> Result<Resident<'a>> {
        let image = Image::new(batch.iter(), &self.gpu, 0)?;
        ensure!(image.launch.tiles > 0, BadRequest, "there are no bytes to move");
        let memory = self.memory_for(&image)?;
        self.execute(&image, &memory)?;
        let moved_bytes = batch.iter().map(|work| work.plan.moved_bytes()).sum();
        let buffer = || self.gpu.guard(DeviceMemory::new(&self.gpu.context, moved_bytes));
        Ok(Resident { copy: [buffer()?, buffer()?], worker: self, batch, image, memory })
    }

    fn memory_for(&mut self, image: &Image<'_>) -> Result<DeviceMemory> {
        self.gpu.check_healthy()?;
        self.gpu.guard(self.gpu.context.enter())?;
        let (bytes, limit) = (image.device_bytes(), self.gpu.worker_bytes);
        ensure!(
            bytes <= limit,
            TooLarge,
            "the job needs {bytes} bytes on the GPU, but may take {limit}: half of --device-memory, or of the card. \
             A table that is not in --gpu-tables counts whole"
        );
        // Memory that is too small is freed here, before more is allocated.
        if let Some(memory) = self.memory.take().filter(|memory| memory.bytes >= bytes) {
            return Ok(memory);
        }
        let roomy = if bytes <= KEPT_BYTES {
            bytes.next_power_of_two().max(2 * WINDOW_BYTES)
        } else {
            bytes
        };
        self.gpu.guard(DeviceMemory::new(&self.gpu.context, roomy.min(limit)))
    }

    fn execute(&mut self, image: &Image<'_>, memory: &DeviceMemory) -> Result<Duration> {
        let times = self.gpu.guard(self.channel.run(image, memory))?;
        self.transfers.upload.record(times.upload);
        self.transfers.download.record(times.download);
        Ok(times.kernel)
    }
}

impl Worker<Tuning> for GpuWorker {
    fn run(&mut self, batch: &mut [Task<'_, Tuning>]) -> Result<()> {
        let works = batch.iter().map(|task| task.work);
        for (range, bytes) in works.clone().flat_map(|work| &work.uploads) {
            range.write(bytes)?;
        }
        let address = self.memory.as_ref().map_or(0, DeviceMemory::start);
        let mut image = Image::new(works.clone(), &self.gpu, address)?;
        if image.launch.tiles == 0 {
            return self.gpu.check_healthy();
        }
        let memory = self.memory_for(&image)?;
        if image.is_anchored && memory.start() != address {
            image = Image::new(works, &self.gpu, memory.start())?;
        }
        let kernel_time = self.execute(&image, &memory)?;
        self.memory = Some(memory).filter(|memory| memory.bytes <= KEPT_BYTES);
        batch.iter_mut().for_each(|task| task.kernel_time = kernel_time);
        Ok(())
    }
}

/// A batch whose inputs are on the device.
pub struct Resident<'a> {
    worker: &'a mut GpuWorker,
    batch: &'a [Work<Tuning>],
    image: Image<'a>,
    memory: DeviceMemory,
    copy: [DeviceMemory; 2],
}

impl Resident<'_> {
    /// Encodes the batch, uploads its records, runs it and waits.
    pub fn run(&mut self) -> Result<()> {
        let image = Image::new(self.batch.iter(), &self.worker.gpu, 0)?;
        self.worker.gpu.guard(self.worker.channel.rerun(&image, &self.memory))
    }

    /// The kernel's time, and that of a device-to-device copy of as many bytes as it writes.
    pub fn race(&mut self) -> Result<(Duration, Duration)> {
        self.worker.gpu.guard(self.worker.channel.race(&self.image, &self.memory, &self.copy))
    }
}
