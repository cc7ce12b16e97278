//! Owned handles over cudarc's plain driver calls.
//!
//! cudarc's own slices track every use with events, which multiplies the driver calls, and they
//! report a failed drop in some later call. A batch needs only these few handles. A failure in
//! `Drop` is ignored: it means that the context is lost, which the call that met it has reported.
#![allow(unsafe_code)]

use std::{ffi::c_void, ops::Range, sync::Arc, time::Duration};

use cudarc::driver::{
    result::{self, DriverError, stream::StreamKind},
    sys,
};

use super::records::{Launch, THREADS};

pub type Result<T> = std::result::Result<T, DriverError>;

pub const HANDLE_BYTES: usize = 64;

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");

/// Whether the driver's library can be loaded. cudarc panics in every other call if it cannot.
pub fn is_installed() -> bool {
    // SAFETY: this loads NVIDIA's library, whose initialisers ask nothing of the program.
    unsafe { sys::is_culib_present() }
}

pub fn device_count() -> Result<usize> {
    result::init()?;
    Ok(result::device::get_count()? as usize)
}

/// A device's name and its UUID. Neither takes a context.
pub fn identify(ordinal: usize) -> Result<(String, [u8; 16])> {
    let device = result::device::get(ordinal as i32)?;
    let uuid = result::device::get_uuid(device)?.bytes.map(|byte| byte.to_ne_bytes()[0]);
    Ok((result::device::get_name(device)?, uuid))
}

pub fn is_out_of_memory(error: DriverError) -> bool {
    error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY
}

/// The name that NVIDIA's documents know an error by.
pub fn describe(error: DriverError) -> String {
    format!("{:?}", error.0)
}

/// A device's primary context, with the kernel loaded. Every other handle keeps it alive.
pub struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    kernel: sys::CUfunction,
}

// SAFETY: the driver's calls may be made from any thread, and these handles never change.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the device is one that the driver just gave, and the PTX ends in a NUL.
        unsafe {
            // By default a wait spins, and a busy GPU would look like busy cores.
            let blocking = sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
            sys::cuDevicePrimaryCtxSetFlags_v2(device, blocking).result()?;
            let handle = result::primary_ctx::retain(device)?;
            let mut context = Self { device, handle, kernel: std::ptr::null_mut() };
            context.enter()?;
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            context.kernel = result::module::get_function(module, c"run_tasks".into())?;
            Ok(Arc::new(context))
        }
    }

    /// Makes this the calling thread's context.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { result::ctx::set_current(self.handle) }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.enter()?;
        Ok(result::mem_get_info()?.0 as u64)
    }

    pub fn total_bytes(&self) -> Result<u64> {
        self.enter()?;
        Ok(result::mem_get_info()?.1 as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retain, and nothing that uses the context is left.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

/// Defines a handle that one worker owns, and that is released within its context.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($raw:ty $(, $field:ident: $kind:ty)*), $release:expr) => {
        $(#[$doc])*
        pub struct $name {
            raw: $raw,
            $(pub $field: $kind,)*
            context: Arc<Context>,
        }

        // SAFETY: the driver's calls may be made from any thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is live, and is never used again.
                let _ = self.context.enter().and_then(|()| unsafe { $release(self.raw) });
            }
        }
    };
}

handle!(DeviceMemory(sys::CUdeviceptr, bytes: u64), result::free_sync);
handle!(
    /// Cached, not write-combined, since the host reads results from it.
    PinnedMemory(*mut c_void, bytes: usize),
    result::free_host
);
handle!(
    /// Another process's allocation, from where its handle points to its end.
    ImportedMemory(sys::CUdeviceptr, bytes: u64, ordinal: usize),
    |raw| sys::cuIpcCloseMemHandle(raw).result()
);
handle!(Event(sys::CUevent), result::event::destroy);
handle!(Stream(sys::CUstream), result::stream::destroy);

impl DeviceMemory {
    pub fn new(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        // SAFETY: the memory is reached only by the device, through offsets within `bytes`.
        let raw = unsafe { result::malloc_sync(bytes as usize)? };
        Ok(Self { raw, bytes, context: Arc::clone(context) })
    }

    pub fn start(&self) -> u64 {
        self.raw
    }

    fn address(&self, offset: u64, bytes: u64) -> sys::CUdeviceptr {
        assert!(offset + bytes <= self.bytes, "a transfer reaches outside device memory");
        self.raw + offset
    }
}

impl ImportedMemory {
    pub fn open(context: &Arc<Context>, handle: [u8; HANDLE_BYTES]) -> Result<Self> {
        context.enter()?;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        let (mut raw, mut base, mut bytes, mut ordinal) = (0, 0, 0, 0i32);
        // SAFETY: each pointer is to a value of the type that its call writes, and the driver checks the handle.
        unsafe {
            sys::cuIpcOpenMemHandle_v2(&raw mut raw, handle, flags).result()?;
            let mut memory = Self { raw, bytes: 0, ordinal: 0, context: Arc::clone(context) };
            sys::cuMemGetAddressRange_v2(&raw mut base, &raw mut bytes, raw).result()?;
            sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, raw).result()?;
            (memory.bytes, memory.ordinal) = (base + bytes as u64 - raw, ordinal as usize);
            Ok(memory)
        }
    }

    pub fn start(&self) -> u64 {
        self.raw
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let Some(from) = self.enter_for(offset, into.len())? else { return Ok(()) };
        // SAFETY: the range is within the allocation, and the copy has ended when this returns.
        unsafe { result::memcpy_dtoh_sync(into, from) }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(to) = self.enter_for(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: the range is within the allocation, and the default stream is always live.
        unsafe {
            result::memcpy_htod_sync(to, bytes)?;
            // From pageable memory, that returns once the bytes are staged.
            result::stream::synchronize(result::stream::null())
        }
    }

    /// The address of a range, unless that is empty.
    fn enter_for(&self, offset: u64, bytes: usize) -> Result<Option<u64>> {
        assert!(
            offset + bytes as u64 <= self.bytes,
            "a transfer reaches outside a caller's memory"
        );
        self.context.enter().map(|()| (bytes > 0).then_some(self.raw + offset))
    }
}

// SAFETY: its methods only pass its address, which never changes, to the driver.
unsafe impl Sync for ImportedMemory {}

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: the allocation is `bytes` long, and is initialised before anything reads it.
        unsafe {
            let raw = result::malloc_host(bytes, 0)?;
            raw.write_bytes(0, bytes);
            Ok(Self { raw, bytes, context: Arc::clone(context) })
        }
    }

    /// No transfer to or from this memory may be in flight while the slice is in use.
    pub unsafe fn host(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised, and the caller vouches that the device leaves it alone.
        unsafe { std::slice::from_raw_parts_mut(self.raw.cast(), self.bytes) }
    }
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let raw = result::event::create(sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC)?;
        Ok(Self { raw, context: Arc::clone(context) })
    }

    /// Waits for the work before this event's last recording, if there was one.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { result::event::synchronize(self.raw) }
    }

    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        // SAFETY: both events are live.
        let milliseconds = unsafe { result::event::elapsed(earlier.raw, self.raw)? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

/// A caller's bytes at `address`, which pass through a worker's memory at `offset`.
pub struct Staged {
    pub address: u64,
    pub offset: u64,
    pub bytes: u64,
}

/// Its unsafe methods queue work. The memory that they name must stay allocated, and the host
/// must leave it alone, until an event recorded after them has been waited for.
impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let raw = result::stream::create(StreamKind::NonBlocking)?;
        Ok(Self { raw, context: Arc::clone(context) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { result::stream::synchronize(self.raw) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { result::event::record(event.raw, self.raw) }
    }

    pub unsafe fn upload(
        &self,
        from: &PinnedMemory,
        range: Range<usize>,
        to: &DeviceMemory,
        offset: u64,
    ) -> Result<()> {
        assert!(range.end <= from.bytes, "an upload reaches outside pinned memory");
        let (from, bytes) = (from.raw.wrapping_byte_add(range.start), range.len());
        // SAFETY: both ranges are in bounds, and the caller vouches for their lifetimes.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.address(offset, bytes as u64), from, bytes, self.raw)
                .result()
        }
    }

    pub unsafe fn download(
        &self,
        from: &DeviceMemory,
        offset: u64,
        to: &PinnedMemory,
        bytes: usize,
    ) -> Result<()> {
        assert!(bytes <= to.bytes, "a download reaches outside pinned memory");
        // SAFETY: both ranges are in bounds, and the caller vouches for their lifetimes.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.raw, from.address(offset, bytes as u64), bytes, self.raw)
                .result()
        }
    }

    /// Fills `to` from the start of `from`.
    pub unsafe fn copy(&self, from: &DeviceMemory, to: &DeviceMemory) -> Result<()> {
        let source = from.address(0, to.bytes);
        // SAFETY: both ranges are in bounds, and the caller vouches for their lifetimes.
        unsafe { result::memcpy_dtod_async(to.raw, source, to.bytes as usize, self.raw) }
    }

    /// Copies between `memory` and a range of a caller's allocation.
    pub unsafe fn stage(
        &self,
        memory: &DeviceMemory,
        staged: &Staged,
        is_inward: bool,
    ) -> Result<()> {
        let own = memory.address(staged.offset, staged.bytes);
        let (to, from) = if is_inward { (own, staged.address) } else { (staged.address, own) };
        // SAFETY: one range is in bounds, and the caller vouches for the other and for their lifetimes.
        unsafe { result::memcpy_dtod_async(to, from, staged.bytes as usize, self.raw) }
    }

    /// `memory` must also hold the image that `launch` came from by the time the kernel starts.
    pub unsafe fn launch(&self, memory: &DeviceMemory, mut launch: Launch) -> Result<()> {
        let mut base = memory.raw - launch.origin;
        let mut arguments: [*mut c_void; 3] = [
            (&raw mut base).cast(),
            (&raw mut launch.tasks).cast(),
            (&raw mut launch.task_count).cast(),
        ];
        // SAFETY: the arguments match `run_tasks`, and the image's plans passed their bounds checks.
        unsafe {
            result::launch_kernel(
                self.context.kernel,
                (launch.tiles, 1, 1),
                (THREADS, 1, 1),
                0,
                self.raw,
                &mut arguments,
            )
        }
    }
}
