//! An upload, from its first byte to `done`, at two sizes.

use std::time::Instant;

use crate::measure::{Cost, cpu_seconds, typical};
use crate::support::Project;
use crate::support::jobs::{done, upload};

const ROUNDS: usize = 3;
const PIPELINE: &str = r#"
sources: { in: { format: csv, http: { listen: "127.0.0.1:0", jobs: true } } }
stages: [filter: body.department != "none"]
sinks: { out: { file: { path: out.jsonl } } }
"#;
const HEADER: [&str; 4] = ["phone", "name", "department", "note"];

fn cells(row: u32) -> [String; 4] {
    let department = ["sales", "support", "sales", "none"][row as usize % 4];
    [
        format!("139{row:08}"),
        format!("Name {row}"),
        department.into(),
        format!("第{}组", row % 1000),
    ]
}

fn csv(rows: u32) -> Vec<u8> {
    [HEADER.join(",")]
        .into_iter()
        .chain((0..rows).map(|row| cells(row).join(",")))
        .collect::<Vec<_>>()
        .join("\r\n")
        .into()
}

/// With a table of shared strings, as Excel writes it.
fn xlsx(rows: u32) -> Vec<u8> {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    workbook
        .add_worksheet()
        .write_row(0, 0, HEADER)
        .unwrap()
        .write_row_matrix(1, 0, (0..rows).map(cells))
        .unwrap();
    workbook.save_to_buffer().unwrap()
}

pub async fn run() {
    println!("jobs: upload to done, median of {ROUNDS} runs");
    let cases = [
        ("csv", csv as fn(u32) -> Vec<u8>, 100_000),
        ("csv", csv, 1_000_000),
        ("xlsx", xlsx, 20_000),
        ("xlsx", xlsx, 200_000),
    ];
    for (name, make, rows) in cases {
        let (file, mut costs) = (make(rows), Vec::new());
        for _ in 0..ROUNDS {
            let project = Project::of(PIPELINE);
            let (process, began) = (project.start().await, Instant::now());
            let url = process.url("p/in");
            let progress = done(&url, &upload(&url, &file, &[]).await).await;
            let cpu = cpu_seconds(&process.child.id().unwrap().to_string(), 11);
            costs.push(Cost {
                wall: began.elapsed().as_secs_f64(),
                cpu,
                peak_mib: process.peak_memory(),
            });
            assert_eq!([&progress["total"], &progress["delivered"]], [rows, rows / 4 * 3]);
        }
        let cost = typical(&costs);
        println!(
            "  {name:4} {rows:7} rows {cost} {:5.2} µs CPU a row",
            cost.cpu * 1e6 / f64::from(rows)
        );
    }
}
