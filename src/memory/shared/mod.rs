//! POSIX shared memory that callers have registered.

mod mapping;

use std::{collections::HashMap, fs::File, io, os::unix::fs::MetadataExt, sync::Arc};

use bytes::Bytes;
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
    pub key: String,
    pub offset: u64,
    pub size: u64,
    /// Its device and inode, which two names for one object share.
    object: (u64, u64),
    file: File,
    mapping: Mapping,
}

#[derive(Default)]
pub struct Regions(RwLock<HashMap<String, Arc<Region>>>);

impl Regions {
    /// Registering the same range under the same name again changes nothing, so it can be retried.
    pub fn register(&self, name: &str, key: &str, offset: u64, size: u64) -> Result<()> {
        let region = Region::open(name, key, offset, size)
            .map_err(|cause| cause.within(format_args!("region {}", quoted(name))))?;
        let mut regions = self.0.write();
        let place = |region: &Region| (region.object, region.offset, region.size);
        ensure!(
            regions.get(name).is_none_or(|old| place(old) == place(&region)),
            BadRequest,
            "region {} is already registered, for other memory; unregister it first",
            quoted(name)
        );
        regions.insert(name.to_owned(), Arc::new(region));
        Ok(())
    }

    pub fn unregister(&self, name: &str) -> Result<()> {
        let region = self.0.write().remove(name);
        region.map(drop).ok_or_else(|| unknown(name))
    }

    /// Unregisters those whose names are chosen, if there are any.
    pub fn forget(&self, chosen: impl Fn(&str) -> bool) {
        // They are unmapped once the lock has been let go.
        let _forgotten: Vec<_> = self.0.write().extract_if(|name, _| chosen(name)).collect();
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

impl Region {
    fn open(name: &str, key: &str, offset: u64, size: u64) -> Result<Self> {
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
        let (name, key) = (name.to_owned(), key.to_owned());
        Ok(Self { name, key, offset, size, object: (object.dev(), object.ino()), file, mapping })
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
            self.region.mapping.is_writable(),
            Unsupported,
            "the server's user may not write region {}",
            name()
        );
        Ok(Self { size: bytes, ..self.clone() })
    }

    /// The object, and the bytes within it.
    pub fn extent(&self) -> ((u64, u64), std::ops::Range<u64>) {
        let start = self.region.offset + self.offset;
        (self.region.object, start..start + self.size)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ((object, own), (other_object, other)) = (self.extent(), other.extent());
        object == other_object && own.start.max(other.start) < own.end.min(other.end)
    }

    /// Fails if the object no longer holds these bytes, or did not when they were last touched.
    pub fn verify(&self) -> Result<()> {
        let Region { name, file, mapping, .. } = &*self.region;
        let holds = file.metadata().is_ok_and(|object| self.extent().1.end <= object.len());
        ensure!(
            holds && mapping.is_intact(),
            BadRequest,
            "the object behind region {} has shrunk, or has no room for its pages; register it again",
            quoted(name)
        );
        Ok(())
    }

    /// Other processes may change these at any time, so they may be copied but never trusted.
    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// Null unless the range may be written.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.region.mapping.writable_at(self.offset as usize)
    }

    /// For a range that [`SharedRange::for_output`] gave for as many bytes.
    pub fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len() as u64, self.size);
        self.region.mapping.write(self.offset as usize, bytes);
    }
}

impl AsRef<[u8]> for SharedRange {
    fn as_ref(&self) -> &[u8] {
        &self.region.mapping.bytes()[self.offset as usize..][..self.size as usize]
    }
}
