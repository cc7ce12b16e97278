//! The two kinds of file, and the folder of each.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Table,
    Recipe,
}

#[derive(Clone, Default)]
pub struct Folders {
    pub tables: Option<PathBuf>,
    pub recipes: Option<PathBuf>,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Table, Self::Recipe];

    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Recipe => "recipe",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Folders {
    pub fn check_readable(&self) -> anyhow::Result<()> {
        for kind in Kind::ALL {
            if let Some(path) = self.of(kind) {
                fs::read_dir(path).with_context(|| format!("--{kind}s {}", path.display()))?;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_none() && self.recipes.is_none()
    }

    pub fn of(&self, kind: Kind) -> Option<&Path> {
        match kind {
            Kind::Table => self.tables.as_deref(),
            Kind::Recipe => self.recipes.as_deref(),
        }
    }
}
