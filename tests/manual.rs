//! Checks that the manual is consistent with the code.

use std::fs;
use std::path::{Path, PathBuf};

fn read_project_file(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn find_files(directory: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    let mut paths = Vec::new();
    for path in entries.map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            paths.extend(find_files(&path, extension));
        } else if path.extension().is_some_and(|actual| actual == extension) {
            paths.push(path);
        }
    }
    paths
}

#[test]
fn manual_pages_are_listed_in_readme_and_doctests() {
    let (readme, doctests) = (read_project_file("README.md"), read_project_file("src/manual.rs"));
    let pages = find_files("docs", "md");
    assert!(!pages.is_empty());
    for page in pages {
        let name = format!("docs/{}", page.file_name().unwrap().display());
        assert!(readme.contains(&name), "README.md does not list {name}");
        assert!(doctests.contains(&name), "src/manual.rs does not list {name}");
    }
}

#[test]
fn guarantees_cite_existing_tests() {
    let sources = [find_files("src", "rs"), find_files("tests", "rs")].concat();
    let source: String = sources.iter().map(read_project_file).collect();
    let page = read_project_file("docs/guarantees.md");
    // A header row is followed by the table's separator row.
    let guarantees: Vec<_> = page
        .lines()
        .zip(page.lines().skip(1).chain([""]))
        .filter(|(line, next_line)| line.starts_with("| ") && !next_line.starts_with("|-"))
        .map(|(line, _)| line)
        .collect();
    assert!(!guarantees.is_empty());
    for guarantee in guarantees {
        let tests = guarantee.trim_end_matches('|').rsplit('|').next().unwrap();
        for test in tests.split(',').map(|test| test.trim().trim_matches('`')) {
            assert!(
                source.contains(&format!("fn {test}(")),
                "docs/guarantees.md cites the unknown test {test:?}"
            );
        }
    }
}

#[test]
fn links_between_pages_resolve_on_git_host_and_in_rustdoc() {
    let rustdoc_source = read_project_file("src/manual.rs");
    let mut link_count = 0;
    for path in find_files("docs", "md") {
        let page = read_project_file(&path);
        let definitions = page.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: "));
        for (label, target) in definitions {
            let (file_name, anchor) = target.split_once('#').unwrap_or((target, ""));
            let target_page = read_project_file(format!("docs/{file_name}"));
            let has_heading = target_page
                .lines()
                .filter_map(|line| line.strip_prefix("##"))
                .map(|heading| heading.trim_start_matches(['#', ' ']))
                .any(|heading| heading.to_lowercase().replace(' ', "-") == anchor);
            assert!(
                anchor.is_empty() || has_heading,
                "{path:?} links to the unknown heading {target}"
            );
            assert!(
                rustdoc_source.contains(&format!("[{label}]: crate::manual::")),
                "src/manual.rs does not define the label {label:?} of {path:?}"
            );
            link_count += 1;
        }
    }
    assert!(link_count > 0);
}

#[test]
fn errors_page_lists_every_variant() {
    let page = read_project_file("docs/errors.md");
    for (path, type_name) in [
        ("src/error/mod.rs", "Error"),
        ("src/error/store.rs", "StoreError"),
        ("src/error/remote.rs", "RemoteError"),
    ] {
        let source = read_project_file(path);
        let (_, body) = source.split_once(&format!("pub enum {type_name} {{")).unwrap();
        let variants: Vec<_> = body
            .lines()
            .take_while(|line| *line != "}")
            .filter_map(|line| line.strip_prefix("    ")?.split(['(', ' ', ',']).next())
            .filter(|name| name.starts_with(char::is_uppercase))
            .collect();
        assert!(!variants.is_empty());
        for variant in variants {
            assert!(
                page.contains(&format!(" `{variant}`")),
                "docs/errors.md does not list {type_name}::{variant}"
            );
        }
    }
}
