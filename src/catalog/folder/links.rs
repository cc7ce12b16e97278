//! Resolves paths so that each symbolic link is read once. However often a link is swapped
//! meanwhile, the files that one scan finds behind it are all behind the same target.

use std::{
    collections::HashMap,
    fs, io,
    path::{self, Component, Path, PathBuf},
};

use rustix::io::Errno;

/// Linux's own limit.
const MAX_DEPTH: usize = 40;

/// Where each path that has been met leads.
#[derive(Default)]
pub struct Links(HashMap<PathBuf, PathBuf>);

impl Links {
    pub fn resolve(&mut self, path: &Path) -> io::Result<PathBuf> {
        self.follow(&path::absolute(path)?, 0)
    }

    fn follow(&mut self, path: &Path, depth: usize) -> io::Result<PathBuf> {
        if depth > MAX_DEPTH {
            return Err(Errno::LOOP.into());
        }
        let mut real = PathBuf::new();
        for component in path.components() {
            if component == Component::ParentDir {
                real.pop();
                continue;
            }
            let next = real.join(component);
            if !self.0.contains_key(&next) {
                let target = match next.symlink_metadata()?.is_symlink() {
                    true => self.follow(&real.join(fs::read_link(&next)?), depth + 1)?,
                    false => next.clone(),
                };
                self.0.insert(next.clone(), target);
            }
            real.clone_from(&self.0[&next]);
        }
        Ok(real)
    }
}
