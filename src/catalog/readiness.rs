//! Whether a server that has just started has what its callers need.

use super::{Kind, Recipe, fault::Fault, folder::Folder, plan::Plan, state::State};
use crate::error::quoted;

/// `None` if it is ready. Other faults are only reported, so that a stray file cannot keep every
/// replica from starting.
pub fn what_lacks(state: &State, recipes: &Folder<Recipe>, plan: &Plan) -> Option<String> {
    if let Some(fault) = plan.faults.iter().find(|fault| fault.file.is_none()) {
        return Some(fault.to_string());
    }
    if recipes.own_files().next().is_none() {
        let absent = plan.absent[Kind::Table as usize].keys().next();
        return (absent.map(|name| format!("table {} has not loaded", quoted(name))))
            .or(plan.unread.as_ref().map(Fault::to_string));
    }
    for (name, held) in &state.recipes {
        if let Err(mistakes) = held.recipe.fit_tables(&|table| state.table(table)) {
            return Some(format!("recipe {} lacks a table: {}", quoted(name), mistakes[0].message));
        }
    }
    let any_runs = state.recipes.values().any(|held| state.mistakes(&held.recipe).is_empty());
    (!any_runs).then(|| "no recipe can run".to_owned())
}
