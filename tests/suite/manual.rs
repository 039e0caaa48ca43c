//! The manual's links, and that its code is among the doctests.

use std::fs;
use std::path::{Path, PathBuf};

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let files =
        [root.into(), root.join("docs")].into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    let pages = files
        .map(|file| file.unwrap().path())
        .filter(|it| it.extension().is_some_and(|it| it == "md"));
    pages.map(|page| (page.clone(), fs::read_to_string(page).unwrap())).collect()
}

#[test]
fn every_link_leads_to_its_file_and_every_named_test_exists() {
    let mut tests = 0;
    for (page, text) in pages() {
        for (at, _) in text.match_indices("](") {
            let (label, target) = (text[..at].rsplit('[').next().unwrap(), &text[at + 2..]);
            let file = target.split([')', '#']).next().unwrap();
            let path = page.with_file_name(file);
            assert!(file.is_empty() || file.contains("://") || path.exists(), "{page:?}: {file}");
            if file.starts_with("../tests/suite") && label.starts_with('`') {
                let signature = format!("fn {}(", label.trim_matches('`'));
                assert!(
                    fs::read_to_string(path).unwrap().contains(&signature),
                    "{page:?}: {label}"
                );
                tests += 1;
            }
        }
    }
    assert!(tests >= 33);
}

#[test]
fn every_page_with_code_is_compiled() {
    let included = [
        include_str!("../../src/manual.rs"),
        include_str!("../../src/lib.rs"),
        include_str!("../../src/jobs/migration/handle.rs"),
    ]
    .concat();
    for (page, text) in pages() {
        let name = page.file_name().unwrap().to_str().unwrap();
        assert!(!text.contains("```rust") || included.contains(&format!("/{name}\"")), "{name}");
    }
}
