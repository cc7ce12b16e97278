//! `tensorsplice check`.

use anyhow::{Result, ensure};
use clap::Args;

use super::flags;
use crate::catalog::{self, GpuTables, TableLoader};

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    catalog: flags::Catalog,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let folders = self.catalog.folders();
        ensure!(
            folders.tables.is_some() || folders.recipes.is_some(),
            "give --tables, --recipes or both"
        );
        folders.check_readable()?;
        let loader = TableLoader::new(self.catalog.table_memory(), GpuTables::default());
        let report = catalog::check(&folders, loader)?;
        report.mistakes.iter().for_each(|mistake| eprintln!("{mistake}"));
        ensure!(report.mistakes.is_empty(), "mistakes found: {}", report.mistakes.len());
        println!("no mistakes; tables: {}, recipes: {}", report.tables.len(), report.recipes.len());
        if folders.tables.is_none() {
            println!("the steps of recipes that use tables are checked only with --tables");
        }
        Ok(())
    }
}
