//! Tells this server's parameters from those that other tools add to a request, which are ignored.
//!
//! Ignoring a misspelling of one of ours would change a result, so a name that is near one is refused.

use std::{collections::BTreeSet, sync::LazyLock};

use crate::{
    error::{Result, error, quoted},
    op::Signature,
};

/// After an input's name, it makes the parameter that gives that input a table.
pub const TABLE_SUFFIX: &str = "__table";
pub const DEVICE: &str = "device";
/// The parameters of an input or an output.
const OF_TENSORS: [&str; 3] =
    ["shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"];
/// What PyTorch, NumPy, TensorFlow and Paddle call some of ours.
const SYNONYMS: [(&str, &str); 17] = [
    ("dim", "axis"),
    ("dims", "axis"),
    ("dimension", "axis"),
    ("chunks", "parts"),
    ("num", "parts"),
    ("numsplits", "parts"),
    ("numorsections", "parts"),
    ("maxlen", "length"),
    ("maxlength", "length"),
    ("paddingvalue", "pad_value"),
    ("fillvalue", "pad_value"),
    ("isreverse", "reverse"),
    ("mode", "pool"),
    ("combiner", "pool"),
    ("pooltype", "pool"),
    ("paddingidx", "padding_id"),
    ("newshape", "shape"),
];
/// Longer names are near none of ours, and are not compared.
const MAX_NAME_BYTES: usize = 64;

static OF_REQUESTS: LazyLock<BTreeSet<&str>> = LazyLock::new(|| {
    Signature::ALL.iter().flat_map(|op| op.parameters).copied().chain([DEVICE]).collect()
});

/// False for a request parameter that is another tool's. `of_model` are those that this model takes.
pub fn is_ours(name: &str, of_model: &[&'static str]) -> Result<bool> {
    if OF_REQUESTS.contains(name) || name.ends_with(TABLE_SUFFIX) {
        return Ok(true);
    }
    let bare = bare(name);
    let synonym = SYNONYMS.iter().find(|(theirs, _)| *theirs == bare).map(|&(_, ours)| ours);
    // As `x0_table`, `x0__tabel` or plain `table`.
    let after_input = bare.trim_start_matches('x').trim_start_matches(|c: char| c.is_ascii_digit());
    let after_underscores = name.rsplit_once("__").map_or("", |(_, suffix)| suffix);
    let is_table =
        is_near(after_input, "table") || is_near(&self::bare(after_underscores), "table");
    let meant = synonym
        .or_else(|| OF_REQUESTS.iter().copied().find(|ours| is_near(&bare, ours)))
        .or_else(|| of_model.iter().copied().find(|ours| shares_a_stem(name, ours)))
        .or(is_table.then_some("x0__table"));
    refuse_if_meant(name, meant).map(|()| false)
}

/// Refuses a misspelt parameter of an input or an output.
pub fn check_of_tensor(name: &str) -> Result<()> {
    if OF_TENSORS.contains(&name) {
        return Ok(());
    }
    let bare = bare(name);
    refuse_if_meant(name, OF_TENSORS.into_iter().find(|ours| is_near(&bare, ours)))
}

fn refuse_if_meant(name: &str, meant: Option<&str>) -> Result<()> {
    meant.map_or(Ok(()), |meant| {
        Err(error!(BadRequest, "there is no parameter {}; did you mean {meant}?", quoted(name)))
    })
}

/// Without its case and its punctuation.
fn bare(name: &str) -> String {
    let letters = name.chars().take(MAX_NAME_BYTES).filter(char::is_ascii_alphanumeric);
    letters.map(|letter| letter.to_ascii_lowercase()).collect()
}

/// As `padding` does with `pad_value`, `truncation` with `truncate`, or `concat_axis` with `axis`.
fn shares_a_stem(name: &str, ours: &str) -> bool {
    let mut telling = ours.split('_').filter(|word| !matches!(*word, "output" | "value"));
    telling.any(|ours| {
        name.split(['_', '-', '.']).take(MAX_NAME_BYTES).map(bare).any(|word| {
            let common = word.bytes().zip(ours.bytes()).take_while(|(a, b)| a == b).count();
            common >= word.len().min(ours.len()).clamp(3, 5)
        })
    })
}

/// Within one slip of the fingers, or two in a long name.
fn is_near(bare_name: &str, ours: &str) -> bool {
    let (ours, most) = (bare(ours), if ours.len() < 7 { 1 } else { 2 });
    bare_name.len().abs_diff(ours.len()) <= most && strsim::osa_distance(bare_name, &ours) <= most
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tools_parameters_are_ignored_and_slips_are_refused() {
        for ours in
            ["axis", "device", "pad_value", "missing", "truncate", "lengths", "rows", "x0__table"]
        {
            assert_eq!(is_ours(ours, &[]), Ok(true), "{ours}");
        }
        let all = Vec::from_iter(OF_REQUESTS.iter().copied());
        let theirs = "content_type headers sequence_id sequence_start sequence_end priority timeout \
            binary_data_output triton_enable_empty_final_response traceparent x-request-id \
            session version user model_table_hint é";
        for name in theirs.split(' ') {
            assert_eq!(is_ours(name, &all), Ok(false), "{name}");
        }
        let slips = "axes axsi Axis dim devcie padValue pad-value padding_value mising reversed \
            lenght part x0_table x0__tabel x1__TABLE table \
            pad padding len truncation concat_axis out_layout";
        for name in slips.split(' ') {
            assert!(is_ours(name, &all).unwrap_err().message().contains("did you mean"), "{name}");
        }
        assert!(check_of_tensor("content_type").is_ok());
        assert!(check_of_tensor("shared_memory_ofset").is_err());
    }
}
