//! Holds imports to one direction: down the list of modules in `lib.rs`.

use std::path::Path;

use regex::Regex;

#[test]
fn a_module_imports_only_those_listed_after_it() {
    let (declaration, import) =
        (Regex::new(r"(?m)^mod (\w+);").unwrap(), Regex::new(r"crate::(\{|\w+)").unwrap());
    let layers = Vec::from_iter(
        declaration.captures_iter(include_str!("lib.rs")).map(|found| found.extract::<1>().1[0]),
    );
    let (root, mut checked) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), 0);
    for file in walkdir::WalkDir::new(&root).into_iter().flatten() {
        let path = file.path().strip_prefix(&root).unwrap().to_string_lossy();
        let own = layers.iter().position(|layer| path.split(['/', '.']).next() == Some(layer));
        let is_test =
            ["tests", "simulation", "fuzz", "layers"].iter().any(|word| path.contains(word));
        let Some(own) = own.filter(|_| path.ends_with(".rs") && !is_test) else { continue };
        let text = std::fs::read_to_string(file.path()).unwrap();
        for found in import.captures_iter(text.split("#[cfg(test)]\nmod tests {").next().unwrap()) {
            // A group is refused too, since it would hide its names from this test.
            assert!(layers[own..].contains(&&found[1]), "{path} imports `{}`", &found[0]);
            checked += 1;
        }
    }
    assert!(checked > 500, "only {checked} imports were seen");
}
