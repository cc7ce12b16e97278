//! Reads both folders once, and finds their mistakes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Folders, TableLoader,
    folder::{self, Loader},
    recipe::Recipe,
    recipe_file::{Mistake, RecipeLoader},
};
use crate::{error::quoted, tensor::Tensor};

#[derive(Default)]
pub struct Report {
    pub tables: Found<Tensor>,
    pub recipes: Found<Arc<Recipe>>,
    /// Each as `FILE:LINE: cause`, or `FILE: cause`.
    pub mistakes: Vec<String>,
}

pub fn load(folders: &Folders, tables: TableLoader) -> std::io::Result<Report> {
    let mut report = Report::default();
    report.tables = report.load_all(folders.tables.as_deref(), tables)?;
    report.recipes = report.load_all(folders.recipes.as_deref(), RecipeLoader)?;
    Ok(report)
}

/// Loads, and also tries each recipe's steps.
pub fn check(folders: &Folders, tables: TableLoader) -> std::io::Result<Report> {
    let mut report = load(folders, tables)?;
    let tables =
        report.tables.iter().map(|(name, found)| (name.clone(), found.1.clone())).collect();
    for (path, recipe) in report.recipes.clone().values() {
        if (folders.tables.is_some() || recipe.tables().next().is_none())
            && let Some(mistake) = recipe.find_mistake(&tables)
        {
            report.add(path, &mistake.into());
        }
    }
    Ok(report)
}

/// Each item with its file, by name.
type Found<T> = BTreeMap<String, (PathBuf, T)>;

impl Report {
    fn add(&mut self, path: &Path, cause: &anyhow::Error) {
        self.mistakes.push(match cause.downcast_ref() {
            Some(Mistake { line, message }) => format!("{}:{line}: {message}", path.display()),
            None => format!("{}: {cause:#}", path.display()),
        });
    }

    fn load_all<L: Loader>(
        &mut self,
        folder: Option<&Path>,
        mut loader: L,
    ) -> std::io::Result<Found<L::Item>> {
        let mut found = Found::new();
        let Some(folder) = folder else { return Ok(found) };
        for path in folder::list(folder, &loader)?.into_keys() {
            let items =
                folder::load(&mut loader, &path).inspect_err(|cause| self.add(&path, cause));
            for (name, item) in items.unwrap_or_default() {
                if let Some((first, _)) = found.get(&name) {
                    self.add(
                        &path,
                        &anyhow::anyhow!("{} also has the name {}", first.display(), quoted(&name)),
                    );
                } else {
                    found.insert(name, (path.clone(), item));
                }
            }
        }
        Ok(found)
    }
}
