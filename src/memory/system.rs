//! How much memory this process may use, as Linux reports it.

use std::fs;

/// The container's limit, under either version of cgroups.
fn container_limit_bytes() -> Option<u64> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or("");
    // A limit on any ancestor binds too. "max" means none, and does not parse.
    let groups = std::path::Path::new(group).ancestors();
    let files = groups.map(|group| format!("/sys/fs/cgroup/{}/memory.max", group.display()));
    files
        .chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".to_owned()])
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
        .min()
}

/// What could be allocated now without swapping, within the container's limit.
pub fn available_bytes() -> Option<u64> {
    within_container("MemAvailable:")
}

/// The machine's memory, or the container's limit if that is less.
pub fn usable_bytes() -> Option<u64> {
    within_container("MemTotal:")
}

fn within_container(field: &str) -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix(field))?;
    let kib: u64 = line.trim().strip_suffix("kB")?.trim().parse().ok()?;
    Some((kib << 10).min(container_limit_bytes().unwrap_or(u64::MAX)))
}
