//! Memory that callers have registered: POSIX shared memory, or allocations on a GPU.

mod device;
mod mapping;

use std::{collections::HashMap, fs::File, io, os::unix::fs::MetadataExt, sync::Arc};

use bytes::Bytes;
pub use device::DeviceMemory;
pub use mapping::MAX_REGIONS;
use parking_lot::RwLock;
use rustix::{fs::Mode, io::Errno, shm};

use self::mapping::Mapping;
use crate::error::{Result, ensure, error, quoted};

const MAX_NAME_BYTES: usize = 256;
/// So that all regions together cannot use up the address space.
const MAX_REGION_BYTES: u64 = 64 << 30;

/// A mapped range of an object. It lasts while it is registered or in use, and holds the object
/// open, so neither unregistering nor unlinking affects a call in flight.
pub struct Region {
    pub name: String,
    pub offset: u64,
    pub size: u64,
    backing: Backing,
}

enum Backing {
    Host { key: String, object: Object, file: File, mapping: Mapping },
    Device(Box<dyn DeviceMemory>),
}

/// What two regions share if their bytes can be the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    File { device: u64, inode: u64 },
    Gpu(usize),
}

#[derive(Default)]
pub struct Regions(RwLock<HashMap<String, Arc<Region>>>);

impl Regions {
    pub fn register(&self, name: &str, key: &str, offset: u64, size: u64) -> Result<()> {
        self.add(name, offset, size, || Backing::on_host(key, offset, size))
    }

    /// `open` gives the range of the caller's allocation.
    pub fn register_on_gpu(
        &self,
        name: &str,
        (offset, size): (u64, u64),
        open: impl FnOnce() -> Result<Box<dyn DeviceMemory>>,
    ) -> Result<()> {
        self.add(name, offset, size, || open().map(Backing::Device))
    }

    /// Registering the same range under the same name again changes nothing, so it can be retried.
    fn add(
        &self,
        name: &str,
        offset: u64,
        size: u64,
        open: impl FnOnce() -> Result<Backing>,
    ) -> Result<()> {
        let backing = (check_region(name, size).and_then(|()| open()))
            .map_err(|cause| cause.within(format_args!("region {}", quoted(name))))?;
        let region = Region { name: name.to_owned(), offset, size, backing };
        let mut regions = self.0.write();
        let (old, place) = (regions.get(name), |region: &Region| (region.start(), region.size));
        ensure!(
            old.is_none_or(|old| place(old) == place(&region)),
            BadRequest,
            "region {} is already registered, for other memory; unregister it first",
            quoted(name)
        );
        // A new mapping mends one whose object had shrunk. On a GPU the first handle stays, since
        // unregistering waits for the calls that use it.
        if old.is_none() || region.device().is_none() {
            regions.insert(name.to_owned(), Arc::new(region));
        }
        Ok(())
    }

    pub fn unregister(&self, name: &str) -> Result<Arc<Region>> {
        self.0.write().remove(name).ok_or_else(|| unknown(name))
    }

    /// Unregisters those that are chosen, if there are any.
    pub fn forget(&self, chosen: impl Fn(&Region) -> bool) -> Vec<Arc<Region>> {
        self.0.write().extract_if(|_, region| chosen(region)).map(|(_, region)| region).collect()
    }

    pub fn all(&self) -> Vec<Arc<Region>> {
        self.0.read().values().cloned().collect()
    }

    pub fn range(&self, name: &str, offset: u64, size: u64) -> Result<SharedRange> {
        let region = self.0.read().get(name).cloned().ok_or_else(|| unknown(name))?;
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= region.size),
            BadRequest,
            "{size} bytes at offset {offset} are outside region {}, which has {}",
            quoted(name),
            region.size
        );
        let range = SharedRange { region, offset, size };
        range.verify().map(|()| range)
    }
}

fn unknown(name: &str) -> crate::error::Error {
    error!(NotFound, "there is no region {}", quoted(name))
}

fn check_region(name: &str, size: u64) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()),
        BadRequest,
        "a name has 1 to {MAX_NAME_BYTES} bytes"
    );
    ensure!(
        (1..=MAX_REGION_BYTES).contains(&size),
        BadRequest,
        "its size must be 1 to {MAX_REGION_BYTES}"
    );
    Ok(())
}

impl Region {
    /// `None` for one on a GPU.
    pub fn key(&self) -> Option<&str> {
        if let Backing::Host { key, .. } = &self.backing { Some(key) } else { None }
    }

    pub fn device(&self) -> Option<&dyn DeviceMemory> {
        if let Backing::Device(memory) = &self.backing { Some(&**memory) } else { None }
    }

    /// Opening a handle again gives the same address.
    fn start(&self) -> (Object, u64) {
        match &self.backing {
            Backing::Host { object, .. } => (*object, self.offset),
            Backing::Device(memory) => (Object::Gpu(memory.ordinal()), memory.address()),
        }
    }
}

impl Backing {
    fn on_host(key: &str, offset: u64, size: u64) -> Result<Self> {
        let (file, writable) = open_object(key)?;
        let unusable = |cause: io::Error| error!(BadRequest, "key {}: {cause}", quoted(key));
        let object = file.metadata().map_err(unusable)?;
        ensure!(object.is_file(), BadRequest, "key {} is not a shared memory object", quoted(key));
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= object.len()),
            BadRequest,
            "{size} bytes at offset {offset} are outside the object {}, which has {}",
            quoted(key),
            object.len()
        );
        let mapping = Mapping::new(&file, offset, size as usize, writable)?;
        let object = Object::File { device: object.dev(), inode: object.ino() };
        Ok(Self::Host { key: key.to_owned(), object, file, mapping })
    }
}

/// Opens for writing too if that is allowed, and says whether it was.
fn open_object(key: &str) -> Result<(File, bool)> {
    // A link could lead to any file, and opening a pipe could block.
    let guards = shm::OFlags::from_bits_retain((libc::O_NOFOLLOW | libc::O_NONBLOCK) as u32);
    let open = |access| shm::open(key, access | guards, Mode::empty()).map(File::from);
    let opened = match open(shm::OFlags::RDWR) {
        Err(Errno::ACCESS | Errno::ROFS) => open(shm::OFlags::RDONLY).map(|file| (file, false)),
        opened => opened.map(|file| (file, true)),
    };
    let key = quoted(key);
    opened.map_err(|cause| match cause {
        Errno::NOENT => error!(NotFound, "there is no shared memory object {key}"),
        Errno::ACCESS => error!(Unsupported, "the server's user may not open the object {key}"),
        Errno::MFILE | Errno::NFILE => {
            error!(Overloaded, "the server has too many files open; retry")
        }
        _ => error!(
            BadRequest,
            "key {key} is not the name of a shared memory object, such as /features"
        ),
    })
}

/// Bytes within a region.
#[derive(Clone)]
pub struct SharedRange {
    region: Arc<Region>,
    pub offset: u64,
    size: u64,
}

impl SharedRange {
    pub fn region(&self) -> &str {
        &self.region.name
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Its first `bytes`, as a place for an output.
    pub fn for_output(&self, bytes: u64) -> Result<Self> {
        let (name, size) = (|| quoted(self.region()), self.size);
        ensure!(
            bytes <= size,
            BadRequest,
            "it has {bytes} bytes, but its range of region {} has {size}",
            name()
        );
        ensure!(
            self.mapping().is_none_or(Mapping::is_writable),
            Unsupported,
            "the server's user may not write region {}",
            name()
        );
        Ok(Self { size: bytes, ..self.clone() })
    }

    /// The object, and the bytes within it.
    pub fn extent(&self) -> (Object, std::ops::Range<u64>) {
        let (object, start) = self.region.start();
        (object, start + self.offset..start + self.offset + self.size)
    }

    /// The number of the GPU that it is on, if it is on one.
    pub fn gpu(&self) -> Option<usize> {
        self.region.device().map(DeviceMemory::ordinal)
    }

    fn mapping(&self) -> Option<&Mapping> {
        if let Backing::Host { mapping, .. } = &self.region.backing { Some(mapping) } else { None }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ((object, own), (other_object, other)) = (self.extent(), other.extent());
        object == other_object && own.start.max(other.start) < own.end.min(other.end)
    }

    /// Fails if the object no longer holds these bytes, or did not when they were last touched.
    pub fn verify(&self) -> Result<()> {
        let Region { name, backing: Backing::Host { file, mapping, .. }, .. } = &*self.region
        else {
            return Ok(());
        };
        let holds = file.metadata().is_ok_and(|object| self.extent().1.end <= object.len());
        ensure!(
            holds && mapping.is_intact(),
            BadRequest,
            "the object behind region {} has shrunk, or has no room for its pages; register it again",
            quoted(name)
        );
        Ok(())
    }

    /// Other processes may change these at any time, so they may be copied but never trusted. For a range
    /// on a GPU they are a placeholder, which only that GPU's backend can make sense of.
    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(View(self.clone()))
    }

    fn within<'a>(&self, region: &'a [u8]) -> &'a [u8] {
        &region[self.offset as usize..][..self.size as usize]
    }

    /// Null unless the host may write the range.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.mapping().map_or(std::ptr::null_mut(), |it| it.writable_at(self.offset as usize))
    }

    /// From a GPU, it blocks until the bytes have come.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len() as u64, self.size);
        match &self.region.backing {
            Backing::Host { mapping, .. } => into.copy_from_slice(self.within(mapping.bytes())),
            Backing::Device(memory) => memory.read(self.offset, into)?,
        }
        self.verify()
    }

    /// For a range that [`SharedRange::for_output`] gave for as many bytes.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len() as u64, self.size);
        match &self.region.backing {
            Backing::Host { mapping, .. } => mapping.write(self.offset as usize, bytes),
            Backing::Device(memory) => memory.write(self.offset, bytes)?,
        }
        Ok(())
    }
}

/// It is private, so that nothing takes a placeholder for a range's bytes.
struct View(SharedRange);

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self.0.within(match &self.0.region.backing {
            Backing::Host { mapping, .. } => mapping.bytes(),
            Backing::Device(memory) => memory.placeholder(),
        })
    }
}
