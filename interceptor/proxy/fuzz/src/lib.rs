//! Each target takes any bytes, and panics if an invariant is violated.
//!
//! `cargo test` replays the files in `seeds/`, so a finding becomes a test when it is put there.

mod authorization;
mod aws;
mod aws_reference;
mod fields;
mod handles;
mod policy;
mod postgres;
mod reference;
mod request;
mod scan;

/// Returns whether the input reached the target's assertions.
pub type Target = fn(&[u8]) -> bool;

/// Each target, with its name.
pub const TARGETS: [(&str, Target); 6] = [
    ("policy", policy::check),
    ("authorization", authorization::check),
    ("aws", aws::check),
    ("handles", handles::check),
    ("postgres", postgres::check),
    ("scan", scan::check),
];

#[test]
fn seeds_pass_and_reach_assertions() {
    for (name, target) in TARGETS {
        let directory = std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("seeds")
            .join(name);
        for seed in directory
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let is_finding = seed
                .file_name()
                .unwrap()
                .to_string_lossy()
                .starts_with("crash-");
            let has_reached_assertions = target(&std::fs::read(&seed).unwrap());
            assert!(has_reached_assertions || is_finding, "{}", seed.display());
        }
    }
}
