//! `tensorsplice check`.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::Args;

use super::flags;
use crate::catalog::{self, GpuTables, Port, Report, TableLoader};

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    catalog: flags::Catalog,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let folders = self.catalog.folders();
        ensure!(!folders.is_empty(), "give --tables, --recipes or both");
        folders.check_readable()?;
        let loader = TableLoader::new(self.catalog.sizes(None).table_bytes, GpuTables::default());
        let Report { snapshot, mut mistakes, warnings } = catalog::load(&folders, loader);
        let (tables, recipes) = (snapshot.tables().len(), snapshot.declarations().count());
        for (folder, count, kind) in
            [(&folders.tables, tables, "tables"), (&folders.recipes, recipes, "recipes")]
        {
            if let Some(folder) = folder.as_ref().filter(|_| count == 0) {
                mistakes.push(format!("{}: it gives no {kind}", folder.display()));
            }
        }
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        mistakes.iter().for_each(|mistake| eprintln!("{mistake}"));
        let mut out = stdout().lock();
        for (name, runnable) in snapshot.recipes().iter().filter(|(_, it)| it.is_sound) {
            writeln!(out, "recipe {name} gives")?;
            let [_, outputs] = snapshot.ports(runnable);
            outputs.iter().try_for_each(|output| writeln!(out, "  {}", described(output)))?;
        }
        ensure!(mistakes.is_empty(), "mistakes found: {}", mistakes.len());
        writeln!(out, "no mistakes; tables: {tables}, recipes: {recipes}")?;
        if folders.tables.is_none() {
            writeln!(out, "the steps of recipes that use tables are checked only with --tables")?;
        }
        Ok(())
    }
}

fn described(Port { name, dtype, dims, lod_levels }: &Port) -> String {
    match (dtype, lod_levels) {
        (None, _) => format!("{name}: known only from a call's sizes or counts"),
        (Some(dtype), 0) => format!("{name}: {dtype} {dims:?}"),
        (Some(dtype), _) => format!("{name}: {dtype} {dims:?}, LoD levels: {lod_levels}"),
    }
}
