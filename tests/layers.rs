//! Checks that imports follow the layer order, and that no import cycle joins two directories.
//!
//! An import is a `use` declaration or a path in code or in macro arguments. Test code and doc
//! links are exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Meta, Token, UseTree};

/// Parent directories with their subdirectories, each of which imports only from those before it.
const LAYER_ORDERS: [(&str, &str); 5] = [
    (
        "",
        "util runtime names error message store selector settings trace broker export amqp client \
         patterns server admin bin",
    ),
    ("store", "io format index space log recovery"),
    ("broker", "dispatch capacity persistence queue routing engine admin"),
    ("amqp", "codec protocol transport client server"),
    ("client", "backend connection session producer consumer listener handles"),
];

/// The segments of a path. A module's path is relative to `src`.
type Segments = Vec<String>;

struct Import {
    file_name: String,
    module: Segments,
    path: Segments,
}

/// The modules and imports of all non-test code.
#[derive(Default)]
struct ModuleTree {
    modules: BTreeSet<Segments>,
    directories: BTreeSet<Segments>,
    test_modules: Vec<Segments>,
    /// The path that each `use` declaration binds, by module and bound name.
    bindings: BTreeMap<(Segments, String), Segments>,
    imports: Vec<Import>,
}

impl ModuleTree {
    /// `files` contains file names relative to `src`, with their source code.
    fn parse(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let mut tree = Self::default();
        for (file_name, source) in files {
            let file_name = file_name.as_ref();
            let mut module: Segments =
                file_name.trim_end_matches(".rs").split('/').map(String::from).collect();
            tree.directories.extend((0..module.len()).map(|length| module[..length].to_vec()));
            module.pop_if(|name| ["mod", "lib", "main"].contains(&name.as_str()));
            tree.modules.insert(module.clone());
            let file = syn::parse_file(source.as_ref())
                .unwrap_or_else(|error| panic!("cannot parse {file_name}: {error}"));
            ImportCollector { tree: &mut tree, file_name, module }.visit_file(&file);
        }
        let is_test =
            |module: &Segments| tree.test_modules.iter().any(|test| module.starts_with(test));
        tree.imports.retain(|import| !is_test(&import.module));
        tree.directories.retain(|directory| !is_test(directory));
        tree
    }

    /// Returns the module that `path`, written in `scope`, leads to, or `None` if it leads through
    /// a re-export of the crate root. The bindings of `importer` and its ancestors are followed.
    fn resolve_path(
        &self,
        importer: &[String],
        scope: &[String],
        path: &[String],
    ) -> Option<Segments> {
        let mut module = scope.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child = [&module[..], &path[index..=index]].concat();
            match segment.as_str() {
                // The root of a binary is `bin/NAME`.
                "crate" => module.truncate(if scope.starts_with(&["bin".into()]) { 2 } else { 0 }),
                "super" => _ = module.pop(),
                "self" => {}
                _ if self.modules.contains(&child) => module = child,
                _ if module.is_empty() && !importer.is_empty() => return None,
                _ => {
                    if importer.starts_with(&module)
                        && let Some(bound) = self.bindings.get(&(module.clone(), segment.clone()))
                    {
                        let path = [bound, &path[index + 1..]].concat();
                        return self.resolve_path(importer, &module, &path);
                    }
                    break;
                }
            }
        }
        Some(module)
    }

    /// Returns the subdirectory of `parent` that contains `module`, or else `parent`.
    fn get_directory<'a>(&self, module: &'a [String], parent: &'a [String]) -> &'a [String] {
        let child = module.get(..=parent.len());
        child.filter(|child| self.directories.contains(*child)).unwrap_or(parent)
    }

    fn find_violations(&self) -> BTreeSet<String> {
        let mut violations = BTreeSet::new();
        for directory in &self.directories {
            if let Some((name, parent)) = directory.split_last()
                && get_layers(parent).is_some_and(|layers| !layers.contains(&name.as_str()))
            {
                violations.insert(format!("{} is not in LAYER_ORDERS", directory.join("/")));
            }
        }
        let mut edges = BTreeMap::new();
        for Import { file_name, module, path } in &self.imports {
            let import = format!("{file_name} imports {}", path.join("::"));
            let Some(target) = self.resolve_path(module, module, path) else {
                violations.insert(format!("{import} through the crate root"));
                continue;
            };
            let depth = module.iter().zip(&target).take_while(|(a, b)| a == b).count();
            let parent = &module[..depth];
            let [from, to] = [module, &target].map(|module| self.get_directory(module, parent));
            let layers = get_layers(parent).unwrap_or_default();
            let find_layer_index = |module: &[String]| {
                let name = module.get(depth)?;
                layers.iter().position(|layer| layer == name)
            };
            if find_layer_index(module).zip(find_layer_index(&target)).is_some_and(|(a, b)| a < b) {
                violations.insert(format!("{import} against the layer order"));
            } else if from != to {
                // The parent is part of the key, because its own files are not its whole subtree.
                edges.entry((parent, from.to_vec(), to.to_vec())).or_insert(import);
            }
        }
        for ((parent, from, to), import) in &edges {
            let mut reachable = vec![to];
            let mut index = 0;
            while let Some(&node) = reachable.get(index) {
                for (edge_parent, edge_from, edge_to) in edges.keys() {
                    if (edge_parent, edge_from) == (parent, node) && !reachable.contains(&edge_to) {
                        reachable.push(edge_to);
                    }
                }
                index += 1;
            }
            if reachable.contains(&from) {
                violations.insert(format!("{import} in a cycle"));
            }
        }
        violations
    }
}

fn get_layers(parent: &[String]) -> Option<Vec<&'static str>> {
    let (_, layers) = LAYER_ORDERS.iter().find(|(name, _)| *name == parent.join("/"))?;
    Some(layers.split_whitespace().collect())
}

/// Adds one file to a `ModuleTree`.
struct ImportCollector<'a> {
    tree: &'a mut ModuleTree,
    file_name: &'a str,
    module: Segments,
}

impl ImportCollector<'_> {
    fn add_import(&mut self, path: Segments) {
        let file_name = self.file_name.to_owned();
        self.tree.imports.push(Import { file_name, module: self.module.clone(), path });
    }

    fn add_use_tree(&mut self, prefix: &[String], use_tree: &UseTree) {
        let extend_prefix = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (mut path, alias) = match use_tree {
            UseTree::Path(path) => {
                return self.add_use_tree(&extend_prefix(&path.ident), &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|item| self.add_use_tree(prefix, item));
            }
            UseTree::Glob(_) => return self.add_import([prefix, &["*".into()]].concat()),
            UseTree::Name(name) => (extend_prefix(&name.ident), None),
            UseTree::Rename(name) => (extend_prefix(&name.ident), Some(name.rename.to_string())),
        };
        path.pop_if(|segment| segment == "self");
        let name = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        // Otherwise `use name;` of another crate would resolve to itself without end.
        if name != path[0] {
            self.tree.bindings.insert((self.module.clone(), name), path.clone());
        }
        self.add_import(path);
    }

    fn add_macro_tokens(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut colon_count = 0;
        for token in tokens.into_iter().map(Some).chain([None]) {
            match (&token, colon_count) {
                (Some(TokenTree::Punct(punct)), _) if punct.as_char() == ':' => {
                    colon_count += 1;
                    continue;
                }
                (Some(TokenTree::Ident(name)), 2) => path.push(name.to_string()),
                _ => {
                    let previous = std::mem::take(&mut path);
                    match token {
                        Some(TokenTree::Ident(name)) => path.push(name.to_string()),
                        // `pub(in path)` is not an import.
                        Some(TokenTree::Group(group)) if previous != ["pub"] => {
                            self.add_macro_tokens(group.stream());
                        }
                        _ => {}
                    }
                    if previous.len() > 1 {
                        self.add_import(previous);
                    }
                }
            }
            colon_count = 0;
        }
    }
}

/// Implements visitor methods that skip a node if it is compiled only for tests.
macro_rules! skip_test_nodes {
    ($($method:ident: $node:ident),* $(,)?) => {$(
        fn $method(&mut self, node: &'ast syn::$node) {
            if !is_test_only(&node.attrs) {
                visit::$method(self, node);
            }
        }
    )*};
}

impl<'ast> Visit<'ast> for ImportCollector<'_> {
    skip_test_nodes! {
        visit_item_const: ItemConst, visit_item_enum: ItemEnum, visit_item_fn: ItemFn,
        visit_item_impl: ItemImpl, visit_item_macro: ItemMacro, visit_item_static: ItemStatic,
        visit_item_struct: ItemStruct, visit_item_trait: ItemTrait, visit_item_type: ItemType,
        visit_impl_item_fn: ImplItemFn, visit_field: Field, visit_field_value: FieldValue,
        visit_variant: Variant, visit_local: Local, visit_arm: Arm, visit_expr_call: ExprCall,
    }

    fn visit_item_mod(&mut self, node: &'ast syn::ItemMod) {
        self.module.push(node.ident.to_string());
        self.tree.modules.insert(self.module.clone());
        if is_test_only(&node.attrs) {
            self.tree.test_modules.push(self.module.clone());
        }
        visit::visit_item_mod(self, node);
        self.module.pop();
    }

    fn visit_item_use(&mut self, node: &'ast syn::ItemUse) {
        if !is_test_only(&node.attrs) {
            self.add_use_tree(&[], &node.tree);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.segments.len() > 1 {
            self.add_import(
                path.segments.iter().map(|segment| segment.ident.to_string()).collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, node: &'ast syn::Macro) {
        self.visit_path(&node.path);
        self.add_macro_tokens(node.tokens.clone());
    }

    /// `pub(in path)` is not an import.
    fn visit_visibility(&mut self, _: &'ast syn::Visibility) {}
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| requires_test(&attribute.meta, "cfg"))
}

/// Returns whether `meta` is `list_name(..)` with a predicate that is false outside tests.
fn requires_test(meta: &Meta, list_name: &str) -> bool {
    let Meta::List(list) = meta else {
        return false;
    };
    let predicates = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    let is_test = |meta: &Meta| meta.path().is_ident("test") || requires_test(meta, "all");
    list.path.is_ident(list_name) && predicates.is_ok_and(|list| list.iter().any(is_test))
}

fn read_source_files(directory: &Path, prefix: &str) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        if path.is_dir() {
            files.extend(read_source_files(&path, &format!("{name}/")));
        } else if name.ends_with(".rs") {
            files.push((name, fs::read_to_string(path).unwrap()));
        }
    }
    files
}

/// Returns the violations of `files`, in a crate that also has a few empty layers.
fn find_violations(files: &[(&str, &str)]) -> Vec<String> {
    let layers = [("util/mod.rs", ""), ("store/mod.rs", ""), ("client/mod.rs", "")];
    ModuleTree::parse(&[&layers, files].concat()).find_violations().into_iter().collect()
}

#[test]
fn crate_sources_have_no_violations() {
    let files = read_source_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "");
    let tree = ModuleTree::parse(&files);
    assert!(tree.imports.iter().any(|import| import.file_name.starts_with("broker/engine/")));
    let violations = Vec::from_iter(tree.find_violations());
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn import_from_later_layer_is_reported_in_every_syntax() {
    for source in [
        "use crate::client::Session;",
        "use crate::{util::Escaped, client::{Session as Renamed}};",
        "use crate::client::*;",
        "use super::super::client;",
        "fn run() { crate::client::connect(); }",
        "fn run() { use crate::client::Session; }",
        "struct Log(Vec<crate::client::Session>);",
        "fn run() { assert!(true, \"{}\", crate::client::NAME); }",
        "macro_rules! connect { () => { $crate::client::connect() }; }",
        "mod inner { use super::super::super::client::Session; }",
        "use crate as root; fn run() { root::client::connect(); }",
        "#[cfg(not(test))] use crate::client::Session;",
        "#[cfg(any(test, unix))] use crate::client::Session;",
    ] {
        let violations = find_violations(&[("store/file.rs", source)]);
        assert_eq!(violations.len(), 1, "{source}: {violations:?}");
        assert!(violations[0].ends_with("against the layer order"), "{source}: {violations:?}");
    }
}

#[test]
fn earlier_layers_test_code_and_doc_links_are_accepted() {
    for source in [
        "use crate::util::Escaped;",
        "/// See [`crate::client::Session`].\npub(in crate::store) struct Log;",
        "#[cfg(test)] use crate::client::Session;",
        "#[cfg(all(unix, test))] fn run() { crate::client::connect(); }",
        "#[cfg(test)] mod tests { use crate::client::Session; }",
    ] {
        assert_eq!(find_violations(&[("store/file.rs", source)]), [""; 0], "{source}");
    }
    let files =
        [("store/mod.rs", "#[cfg(test)] mod tests;"), ("store/tests/mod.rs", "use crate::Broker;")];
    assert_eq!(find_violations(&files), [""; 0]);
}

#[test]
fn import_against_nested_order_is_reported() {
    for (parent, earlier, later) in [
        ("broker", "queue", "engine"),
        ("store", "space", "log"),
        ("amqp", "protocol", "server"),
        ("client", "session", "consumer"),
    ] {
        let [earlier_file, later_file] =
            [earlier, later].map(|name| format!("{parent}/{name}/mod.rs"));
        let source = format!("use super::{later}::Item;");
        assert_eq!(
            find_violations(&[(&earlier_file, &source), (&later_file, "")]),
            [format!("{earlier_file} imports super::{later}::Item against the layer order")]
        );
    }
}

#[test]
fn import_through_parent_reexport_is_resolved() {
    let violations = find_violations(&[
        ("store/mod.rs", "pub use log::Frame; pub use io::Disk;"),
        ("store/io/mod.rs", "use crate::store::Frame;"),
        ("store/log/mod.rs", "use crate::store::Disk;"),
    ]);
    assert_eq!(violations, ["store/io/mod.rs imports crate::store::Frame against the layer order"]);
}

#[test]
fn import_through_crate_root_is_reported() {
    let violations = find_violations(&[("client/file.rs", "use crate::Message;")]);
    assert_eq!(violations, ["client/file.rs imports crate::Message through the crate root"]);
}

#[test]
fn cycle_between_directories_is_reported() {
    let violations = find_violations(&[
        ("util/a/mod.rs", "use super::b::inner::B;"),
        ("util/b/inner/mod.rs", ""),
        ("util/b/mod.rs", "use super::c::C;"),
        ("util/c/mod.rs", "use super::a::A;"),
        ("util/d/mod.rs", "use super::a::A;"),
    ]);
    assert_eq!(violations.len(), 3, "{violations:?}");
    assert!(violations.iter().all(|violation| violation.ends_with("in a cycle")));
}

#[test]
fn cycle_between_parent_and_subdirectory_is_reported() {
    let violations = find_violations(&[
        ("store/mod.rs", "struct Store(log::Log);"),
        ("store/options.rs", ""),
        ("store/log/mod.rs", "use super::options::Options;"),
    ]);
    let expected = [
        "store/log/mod.rs imports super::options::Options in a cycle",
        "store/mod.rs imports log::Log in a cycle",
    ];
    assert_eq!(violations, expected);
}

#[test]
fn cycle_within_one_directory_is_accepted() {
    let files = [("util/a.rs", "use super::b::B;"), ("util/b.rs", "use super::a::A;")];
    assert_eq!(find_violations(&files), [""; 0]);
}

#[test]
fn directory_without_layer_is_reported() {
    let violations = find_violations(&[("store/cache/mod.rs", "")]);
    assert_eq!(violations, ["store/cache is not in LAYER_ORDERS"]);
}
