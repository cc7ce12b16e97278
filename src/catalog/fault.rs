//! What is wrong with a file, or keeps its change from being served.

use std::fmt;

use super::{
    Kind,
    folder::{Content, Folder, Name, Stamp, Standing},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// It should pass by itself, and is reported only if it lasts.
    Waiting,
    /// The file is sound, but serving it could give wrong rows or break a recipe.
    Held,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fault {
    pub kind: Kind,
    /// `None` for the folder itself.
    pub file: Option<Name>,
    /// The version at fault, so that the next one is reported too.
    pub stamp: Option<Stamp>,
    pub line: Option<usize>,
    pub level: Level,
    pub cause: String,
}

/// A mistake in a recipe's file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Mistake {
    pub line: usize,
    pub message: String,
}

impl Fault {
    pub fn new<T: Content>(
        folder: &Folder<T>,
        file: &Name,
        level: Level,
        cause: impl fmt::Display,
    ) -> Self {
        let stamp = folder.file(file).and_then(|file| file.stamp());
        let (kind, file, cause) = (T::KIND, Some(file.clone()), cause.to_string());
        Self { kind, file, stamp, line: None, level, cause }
    }

    /// `None` if the file is sound, or gone.
    pub fn of_file<T: Content>(folder: &Folder<T>, file: &Name) -> Option<Self> {
        Some(match folder.standing(file)? {
            Standing::Sound(..) => return None,
            Standing::Waiting(why) => Self::new(folder, file, Level::Waiting, why),
            Standing::Broken(cause) => match cause.downcast_ref() {
                Some(mistake) => Self::at(folder, file, Level::Failed, mistake),
                None => Self::new(folder, file, Level::Failed, format_args!("{cause:#}")),
            },
        })
    }

    pub fn of_folder<T: Content>(folder: &Folder<T>) -> Option<Self> {
        let (cause, level) = (folder.fault.clone()?, Level::Failed);
        Some(Self { kind: T::KIND, file: None, stamp: None, line: None, level, cause })
    }

    pub fn at<T: Content>(folder: &Folder<T>, file: &Name, level: Level, at: &Mistake) -> Self {
        Self { line: Some(at.line), ..Self::new(folder, file, level, &at.message) }
    }
}

/// For a caller, who is told the file's name but not the server's paths.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{}", file.display())?,
            None => write!(f, "the {}s' folder", self.kind)?,
        }
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        write!(f, ": {}", self.cause)
    }
}
