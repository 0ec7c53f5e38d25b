//! The manual's tables that follow from the code.

#![cfg(test)]

const COMPATIBILITY: &str = include_str!("../docs/compatibility.md");

#[test]
fn the_compatibility_page_lists_every_kind() {
    for kind in muster_kinds::all() {
        assert!(COMPATIBILITY.contains(&format!("\n| {} |", kind.kind)), "{}", kind.kind);
    }
}

#[test]
fn the_compatibility_page_ends_with_the_fields_that_draw_a_warning() {
    let row = |field: &muster_kinds::UnheededField| {
        format!("| {} | `{}` | {} |\n", field.kind, field.path, field.consequence)
    };
    let table: String = muster_kinds::unheeded_fields().map(row).collect();
    assert!(
        COMPATIBILITY.ends_with(&format!("|---|---|---|\n{table}")),
        "the last table should have these rows:\n{table}"
    );
}
