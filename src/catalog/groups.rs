//! Joins changes that share a file, since a file's tensors change together.

use std::collections::HashMap;

use super::{
    Kind,
    fault::Fault,
    folder::Name,
    state::{Breakage, Edit},
};

#[derive(Default)]
pub struct Group {
    pub edit: Edit,
    pub files: Vec<(Kind, Name)>,
    /// The faults of those of its tables and recipes that cannot change.
    pub blockers: Vec<Fault>,
    /// Whether any of them is served now.
    pub replaces: bool,
}

#[derive(Default)]
pub struct Groups {
    groups: Vec<Group>,
    by_file: HashMap<(Kind, Name), usize>,
}

impl Group {
    pub fn joined(groups: impl IntoIterator<Item = Self>) -> Self {
        let mut joined = Self::default();
        groups.into_iter().for_each(|group| joined.absorb(group));
        joined
    }

    fn absorb(&mut self, other: Self) {
        self.edit.tables.extend(other.edit.tables);
        self.edit.recipes.extend(other.edit.recipes);
        self.files.extend(other.files);
        self.blockers.extend(other.blockers);
        self.replaces |= other.replaces;
    }

    pub fn touches(&self, broken: &Breakage) -> bool {
        let uses = |name: &str| broken.recipe.recipe.tables().any(|table| table == name);
        self.edit.recipes.iter().any(|(name, _)| *name == broken.name)
            || self.edit.tables.iter().any(|(name, _)| uses(name))
    }
}

impl Groups {
    /// The group that has all these files.
    pub fn of(&mut self, kind: Kind, files: impl IntoIterator<Item = Name>) -> &mut Group {
        let files: Vec<(Kind, Name)> = files.into_iter().map(|file| (kind, file)).collect();
        let known = files.iter().filter_map(|file| self.by_file.get(file).copied());
        // The smaller groups move, so that no file moves often.
        let at = known.max_by_key(|&at| self.groups[at].files.len()).unwrap_or_else(|| {
            self.groups.push(Group::default());
            self.groups.len() - 1
        });
        for file in files {
            let other = match self.by_file.get(&file) {
                Some(&other) if other == at => continue,
                Some(&other) => std::mem::take(&mut self.groups[other]),
                None => Group { files: vec![file], ..Group::default() },
            };
            self.by_file.extend(other.files.iter().map(|file| (file.clone(), at)));
            self.groups[at].absorb(other);
        }
        &mut self.groups[at]
    }

    pub fn finish(self) -> Vec<Group> {
        self.groups
    }
}
