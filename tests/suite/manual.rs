//! The manual's links work both as Markdown and in rustdoc, and its code is run.

use std::fs;
use std::path::{Path, PathBuf};

/// The tutorial's crate. A doctest would leave its tests out, so they run here.
#[allow(dead_code)]
#[path = "tutorial/src/main.rs"]
mod tutorial;

const MODULES: &str = include_str!("../../src/manual.rs");

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

struct Page {
    path: PathBuf,
    /// All that is outside code blocks.
    prose: String,
    /// The language and the text of each code block.
    blocks: Vec<(String, String)>,
}

impl Page {
    fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let parts: Vec<_> = text.split("\n```").collect();
        let blocks = parts.iter().skip(1).step_by(2).map(|it| it.split_once('\n').unwrap());
        Self {
            path,
            prose: parts.iter().step_by(2).copied().collect(),
            blocks: blocks.map(|(language, code)| (language.into(), code.into())).collect(),
        }
    }

    fn all_in(folder: &str) -> Vec<Self> {
        let files = fs::read_dir(root().join(folder)).unwrap().map(|file| file.unwrap().path());
        files.filter(|it| it.extension().is_some_and(|it| it == "md")).map(Self::read).collect()
    }

    fn name(&self) -> &str {
        self.path.file_stem().unwrap().to_str().unwrap()
    }

    fn between(&self, start: &str, end: char) -> impl Iterator<Item = &str> {
        self.prose.split(start).skip(1).map(move |rest| rest.split(end).next().unwrap())
    }

    /// The targets of links like `[text](target)`.
    fn inline_targets(&self) -> impl Iterator<Item = &str> {
        self.between("](", ')').filter(|target| !target.contains("://"))
    }

    /// The label and the target of lines like `[label]: target`.
    fn definitions(&self) -> impl Iterator<Item = (&str, &str)> {
        self.prose.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: "))
    }

    fn has_heading(&self, anchor: &str) -> bool {
        let mut headings = self.prose.lines().filter(|line| line.starts_with('#'));
        headings.any(|heading| {
            let mut words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
            words.retain(|it| it.is_alphanumeric() || matches!(it, '-' | '_'));
            words == anchor
        })
    }
}

/// What `src/manual.rs` lists as the page's headings, if it has the page.
fn listed_headings(page: &str) -> Option<&'static str> {
    MODULES.split_once(&format!(": \"{page}\" ["))?.1.split(']').next()
}

#[test]
fn every_link_leads_to_its_file_and_heading() {
    for page in ["", "docs", "examples"].into_iter().flat_map(Page::all_in) {
        for target in page.inline_targets().chain(page.definitions().map(|(_, target)| target)) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let path =
                if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let exists =
                path.exists() && (anchor.is_empty() || Page::read(path).has_heading(anchor));
            assert!(exists, "{}: {target}", page.name());
        }
    }
}

#[test]
fn every_link_between_pages_works_in_rustdoc_too() {
    let changelog = Page::read(root().join("CHANGELOG.md"));
    for page in Page::all_in("docs").into_iter().chain([changelog]) {
        let name = page.name();
        for target in page.inline_targets() {
            assert!(target.starts_with('#'), "{name}: link to {target} as [text][page#heading]");
        }
        let text: String = page.prose.split('`').step_by(2).collect();
        let count = |part| text.matches(part).count();
        let in_links = 2 * count("][") + count("](") + count("]: ");
        assert_eq!(count("]"), in_links, "{name}: a link has no label");

        for label in page.between("][", ']') {
            let (other, anchor) = label.split_at(label.find('#').unwrap_or(label.len()));
            let target = format!("{other}.md{anchor}");
            let is_defined = page
                .definitions()
                .any(|it| (it.0, it.1.trim_start_matches("docs/")) == (label, &target));
            assert!(is_defined, "{name}: end the page with [{label}]: {target}");

            let heading = anchor.strip_prefix('#').map(|it| format!("\"{it}\""));
            let is_listed =
                listed_headings(other).is_some_and(|it| it.contains(&heading.unwrap_or_default()));
            assert!(is_listed, "{name}: list {label} in src/manual.rs");
        }
    }
}

#[test]
fn every_page_is_in_rustdoc_and_in_both_tables_of_contents() {
    let readme = include_str!("../../README.md");
    for page in Page::all_in("docs") {
        let name = page.name();
        assert!(listed_headings(name).is_some(), "{name}");
        assert!(MODULES.contains(&format!("]({})", name.replace('-', "_"))), "{name}");
        assert!(readme.contains(&format!("](docs/{name}.md)")), "{name}");
    }
}

#[test]
fn all_rust_code_is_compiled_and_none_is_hidden() {
    for page in Page::all_in("docs").into_iter().chain([Page::read(root().join("README.md"))]) {
        for (language, code) in &page.blocks {
            let is_rust = matches!(language.as_str(), "rust" | "rust,no_run");
            let is_other = !language.is_empty() && language.chars().all(char::is_alphanumeric);
            assert!(is_rust || is_other, "{}: a block of {language:?}", page.name());

            let is_hidden = |line: &str| line.split_whitespace().next() == Some("#");
            assert!(!is_rust || !code.lines().any(is_hidden), "{}:\n{code}", page.name());
        }
    }
}

#[test]
fn the_tutorial_shows_the_crate_that_is_tested_here() {
    let blocks = Page::read(root().join("docs/tutorial.md")).blocks;
    let block = |text| &blocks.iter().find(|(_, code)| code.contains(text)).unwrap().1;
    let main = format!("{}\n\n{}\n", block("fn sign_up"), block("mod tests"));
    assert_eq!(main, include_str!("tutorial/src/main.rs"));
    assert_eq!(block("- kind: Task"), include_str!("tutorial/index.yaml").trim_end());
}

#[test]
fn every_kind_of_error_is_explained() {
    let source = include_str!("../../src/error.rs");
    let body = source.split("pub enum ErrorKind {").nth(1).unwrap().split('}').next().unwrap();
    let kinds: Vec<_> = body.lines().map(str::trim).filter(|it| !it.starts_with('/')).collect();
    assert!(kinds.contains(&"OutcomeUnknown,"));
    for kind in kinds.iter().filter_map(|line| line.strip_suffix(',')) {
        assert!(include_str!("../../docs/errors.md").contains(&format!("| `{kind}` |")), "{kind}");
    }
}

#[test]
fn every_test_that_is_named_for_a_practice_exists() {
    let rows = include_str!("../../docs/practices.md").lines();
    let cells = rows.filter_map(|row| row.strip_suffix("` |")?.rsplit_once("| `"));
    let tests: Vec<_> = cells.filter_map(|(_, cell)| cell.split_once("` in `")).collect();
    assert!(tests.len() >= 33);
    for (test, file) in tests {
        let source = fs::read_to_string(root().join("tests/suite").join(file)).unwrap();
        assert!(source.contains(&format!("fn {test}(")), "{test}");
    }
}
