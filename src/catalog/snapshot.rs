//! All that is served at one moment. It never changes, so a request sees one version of everything.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Kind, Port, Recipe,
    fault::Fault,
    recipe::{NamedSizes, Origin, vector},
    state::{HeldRecipe, State},
};
use crate::{
    error::{Error, Reason, Result, error, quoted},
    op::Compiled,
    tensor::Tensor,
};

#[derive(Default)]
pub struct Snapshot {
    tables: BTreeMap<String, Tensor>,
    /// Those whose tables are there, and are as they declare.
    recipes: BTreeMap<String, Arc<Runnable>>,
    unfit: BTreeMap<String, Arc<Recipe>>,
    causes: Causes,
}

/// Why names that callers may ask for are not served.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Causes {
    /// For each kind, what the files have and is not served: with its fault, or `None` if it is on its way.
    pub absent: [BTreeMap<String, Option<Fault>>; 2],
    /// The fault of a table file that has never been read, and so might hold any name.
    pub unread: Option<Fault>,
    /// Whether the files that were there at the start have not all been tried.
    pub is_loading: bool,
    pub is_ready: bool,
}

/// A recipe, with what it has taken from this snapshot's tables.
pub struct Runnable {
    pub recipe: Arc<Recipe>,
    pub sizes: NamedSizes,
    /// Whether sizes were found that suit all its steps. Calls are tried even if not.
    pub is_sound: bool,
    pub compiled: Option<Arc<Compiled>>,
    /// Those that it declares, in order.
    tables: Vec<Tensor>,
}

impl Runnable {
    /// Appends the inputs that a caller does not send, given the sizes of its named dims.
    pub fn add_own_inputs(&self, sizes: &NamedSizes, inputs: &mut Vec<Tensor>) -> Result<()> {
        let mut tables = self.tables.iter();
        for (_, origin) in &self.recipe.inputs {
            match origin {
                Origin::Caller(_) => {}
                Origin::Table(_) => inputs.extend(tables.next().cloned()),
                Origin::Values(values) => inputs
                    .push(vector(values.iter().map(|dim| dim.size(sizes).unwrap_or_default()))?),
            }
        }
        Ok(())
    }
}

impl Snapshot {
    pub(super) fn loading() -> Self {
        Self { causes: Causes { is_loading: true, ..Causes::default() }, ..Self::default() }
    }

    pub(super) fn new(state: &State, causes: Causes) -> Self {
        let tables = state.tables.iter().map(|(name, held)| (name.clone(), held.tensor.clone()));
        let mut snapshot = Self { tables: tables.collect(), causes, ..Self::default() };
        for (name, HeldRecipe { recipe, .. }) in &state.recipes {
            if let Ok(sizes) = recipe.fit_tables(&|table| state.table(table)) {
                let verdict = recipe.verdict(&|table| state.table(table), &sizes);
                let runnable = Runnable {
                    recipe: Arc::clone(recipe),
                    sizes,
                    is_sound: verdict.is_ok(),
                    compiled: verdict.ok().flatten(),
                    tables: recipe
                        .tables()
                        .filter_map(|table| state.table(table))
                        .cloned()
                        .collect(),
                };
                snapshot.recipes.insert(name.clone(), Arc::new(runnable));
            } else {
                snapshot.unfit.insert(name.clone(), Arc::clone(recipe));
            }
        }
        snapshot
    }

    pub fn tables(&self) -> &BTreeMap<String, Tensor> {
        &self.tables
    }

    pub fn recipes(&self) -> &BTreeMap<String, Arc<Runnable>> {
        &self.recipes
    }

    /// Those that cannot run too.
    pub fn recipe_names(&self) -> impl Iterator<Item = &String> {
        self.recipes
            .keys()
            .chain(self.unfit.keys())
            .chain(self.causes.absent[Kind::Recipe as usize].keys())
    }

    /// Whether a file gives a recipe this name, whether or not it can run.
    pub fn has_recipe(&self, name: &str) -> bool {
        self.declaration(name).is_some()
            || self.causes.absent[Kind::Recipe as usize].contains_key(name)
    }

    /// In order of name, with those whose tables are not there.
    pub fn declarations(&self) -> impl Iterator<Item = (&String, &Arc<Recipe>)> {
        let runnable = self.recipes.iter().map(|(name, runnable)| (name, &runnable.recipe));
        runnable.chain(&self.unfit).collect::<BTreeMap<_, _>>().into_iter()
    }

    /// What a recipe's file says, even if its tables are not there.
    pub fn declaration(&self, name: &str) -> Option<&Arc<Recipe>> {
        self.recipes.get(name).map(|runnable| &runnable.recipe).or(self.unfit.get(name))
    }

    pub fn table(&self, name: &str) -> Result<&Tensor> {
        self.tables.get(name).ok_or_else(|| self.lack(Kind::Table, name))
    }

    pub fn recipe(&self, name: &str) -> Result<&Arc<Runnable>> {
        self.recipes.get(name).ok_or_else(|| match self.unfit.get(name) {
            Some(recipe) => self.why_unfit(recipe).within(recipe.program.title()),
            None => self.lack(Kind::Recipe, name),
        })
    }

    /// A recipe's inputs and its outputs.
    pub fn ports(&self, Runnable { recipe, sizes, .. }: &Runnable) -> [Vec<Port>; 2] {
        recipe.ports(&|name| self.tables.get(name), sizes)
    }

    /// The caller is not at fault, and another replica may do better, so none of these is `NOT_FOUND`.
    #[cold]
    fn why_unfit(&self, recipe: &Recipe) -> Error {
        let lack = recipe.tables().find_map(|name| self.table(name).err());
        let misfit = || recipe.fit_tables(&|name| self.tables.get(name)).err()?.into_iter().next();
        match (lack, misfit()) {
            (Some(lack), _) if lack.reason() != Reason::NotFound => lack,
            (Some(lack), _) => error!(NotLoaded, "{lack}"),
            (None, misfit) => {
                error!(NotLoaded, "{}", misfit.map_or(String::new(), |it| it.message))
            }
        }
    }

    #[cold]
    fn lack(&self, kind: Kind, name: &str) -> Error {
        let Causes { absent, unread, is_loading, is_ready } = &self.causes;
        let (absent, name) = (absent[kind as usize].get(name), quoted(name));
        match (absent, unread.as_ref().filter(|_| kind == Kind::Table)) {
            (Some(Some(fault)), _) => error!(NotLoaded, "{kind} {name} is not loaded: {fault}"),
            (Some(None), _) => error!(Overloaded, "{kind} {name} is still loading; retry"),
            (None, _) if *is_loading => error!(Overloaded, "the {kind}s are still loading; retry"),
            (None, Some(fault)) => {
                let reason = if *is_ready { Reason::NotFound } else { Reason::NotLoaded };
                let message = "unless it is in a file that is not loaded";
                Error::new(reason, format_args!("there is no table {name}, {message}: {fault}"))
            }
            (None, None) => error!(NotFound, "there is no {kind} {name}"),
        }
    }
}
