//! `init`.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;

use super::{Failure, Outcome};
use crate::pipeline::schema;
use crate::rehearsal::TestFile;

pub fn execute() -> Outcome {
    let [of_pipelines, of_tests] = [schema::of_pipeline(), schema::of_file::<TestFile>()]
        .map(|schema| format!("{:#}\n", schema.as_value()));
    let files = [
        ("pipelines/orders.yaml", include_str!("starter/orders.yaml")),
        ("pipelines/orders.test.yaml", include_str!("starter/orders.test.yaml")),
        ("pipelines/orders.jsonl", include_str!("starter/orders.jsonl")),
        ("plugins/pricing.rhai", include_str!("starter/pricing.rhai")),
        (".schemas/pipeline.json", &of_pipelines),
        (".schemas/test.json", &of_tests),
    ];
    if let Some((taken, _)) = files.iter().find(|(path, _)| fs::symlink_metadata(path).is_ok()) {
        return Err(Failure::Usage(format!("{taken} is there already; nothing was written")));
    }
    let mut out = std::io::stdout();
    for (path, content) in files {
        let folder = Path::new(path).parent().map_or(Ok(()), fs::create_dir_all);
        folder
            .and_then(|()| fs::write(path, content))
            .with_context(|| format!("cannot write {path}"))?;
        writeln!(out, "made {path}")?;
    }
    writeln!(out, "\nNext:\n  humpyard test\n  humpyard run")?;
    Ok(ExitCode::SUCCESS)
}
