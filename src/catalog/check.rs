//! Reads both folders once, and finds their mistakes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use super::{
    Folders, TableLoader,
    folder::{self, Loader},
    recipe::{Dim, Origin, Recipe},
    recipe_file::{Mistake, RecipeLoader},
};
use crate::{
    error::quoted,
    op::{Evaluation, Meter, Pause},
    tensor::{Dtype, Level, Lod, Shape, Spec, Tensor},
};

/// The sizes tried for a recipe's open dims. The first divides by every small number of parts.
const SAMPLE_SIZES: [u64; 4] = [840, 2, 1, 0];
const SAMPLE_BYTES: u64 = 256 << 20;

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
    let tables = report.tables.clone();
    for (path, recipe) in report.recipes.clone().values() {
        let attempt = |size| try_out(recipe, size, folders.tables.is_some().then_some(&tables));
        // A step may suit only some sizes, so a recipe is at fault only if it suits none.
        if let Err(mistake) = attempt(SAMPLE_SIZES[0])
            && SAMPLE_SIZES[1..].iter().all(|&size| attempt(size).is_err())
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

/// Checks the steps with every open dim at `size`, as far as they go without a caller's bytes.
fn try_out(recipe: &Recipe, size: u64, tables: Option<&Found<Tensor>>) -> Result<(), Mistake> {
    let mut inputs = Vec::new();
    for ((_, origin), &line) in recipe.inputs.iter().zip(&recipe.input_lines) {
        let sample = match (origin, tables) {
            (Origin::Table(_), None) => return Ok(()),
            (Origin::Table(name), Some(tables)) => (tables.get(name).map(|found| found.1.clone()))
                .ok_or_else(|| format!("there is no table {}", quoted(name))),
            _ => sample(origin, size).map_err(|cause| cause.to_string()),
        };
        inputs.push(sample.map_err(|message| Mistake { line, message })?);
    }
    let mut evaluation = Evaluation::new(Arc::clone(&recipe.program), inputs.into_iter());
    let mut meter = Meter::default();
    meter.allow(SAMPLE_BYTES, true);
    let Some(Pause::Failed(cause)) = evaluation.check(&mut meter).err() else { return Ok(()) };
    let message = format!("{cause} (with open dims taken as {size})");
    Err(Mistake { line: recipe.step_lines[evaluation.checked_steps()], message })
}

fn sample(origin: &Origin, size: u64) -> crate::error::Result<Tensor> {
    let sized = |dims: &[Dim]| -> Vec<u64> {
        dims.iter()
            .map(|dim| if let Dim::Fixed(fixed) = dim { *fixed as u64 } else { size })
            .collect()
    };
    let Origin::Caller(declared) = origin else {
        let values = if let Origin::Values(values) = origin { sized(values) } else { Vec::new() };
        let spec =
            Spec::new(Dtype::Int64, Shape::joined(&[&[values.len() as u64]])?, Default::default())?;
        return Ok(Tensor::new(spec, values.into_iter().flat_map(u64::to_le_bytes).collect()));
    };
    let dims = sized(&declared.dims);
    let level = |above: usize| {
        let rows = if above == 0 { dims.first().copied().unwrap_or_default() } else { 1 };
        Level::from_lengths([rows as i64].into_iter())
    };
    let lod = Lod::new((0..declared.lod_levels).rev().map(level).collect::<Result<_, _>>()?)?;
    let spec =
        Spec::new(declared.dtype, Shape::joined(&[&dims])?, declared.layout)?.with_lod(lod)?;
    Ok(Tensor::new(spec, Bytes::new()))
}
