//! A workbook's rows, streamed a cell at a time, with each cell as the text that Excel would mean.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::sync::mpsc;

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx};

use super::row::{MAX_COLUMNS, Row, Rows};
use super::table::Input;
use crate::script::Fault;
use crate::units::MIB;

/// A workbook's table of strings is read into memory whole.
const MAX_PART: u64 = 128 * MIB as u64;
const MAX_SHEETS: u64 = 4096 * MIB as u64;
const BATCH_BYTES: usize = MIB / 2;
/// Excel keeps this many, and shows nothing of the rest.
const SIGNIFICANT_DIGITS: usize = 15;

type Workbook = Xlsx<BufReader<File>>;

/// A zip file is read from its end, so the input is first copied to a file that has no name.
pub fn rows(mut input: Input, sheet: Option<String>) -> io::Result<Rows> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut input, &mut file)?;
    let (sender, batches) = mpsc::sync_channel(1);
    // The cell reader borrows its workbook, so the two live on a thread's stack.
    std::thread::spawn(move || {
        let read = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            read(file, sheet, |rows| sender.send(Ok(rows)).is_ok())
        }));
        if let Err(problem) = read.unwrap_or_else(|_| Err("the workbook is damaged".into())) {
            _ = sender.send(Err(problem));
        }
    });
    Ok(Box::new(move || Ok(batches.recv().ok())))
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the workbook cannot be read: {cause}")
}

/// `emit` says whether anyone still wants rows.
fn read(
    mut file: File,
    sheet: Option<String>,
    emit: impl Fn(Vec<Row>) -> bool,
) -> Result<(), String> {
    check_sizes(&file)?;
    file.rewind().map_err(damaged)?;
    let mut workbook = Workbook::new(BufReader::new(file)).map_err(damaged)?;
    let Some(sheet) = choose_sheet(&mut workbook, sheet)? else { return Ok(()) };
    let mut cells = workbook.worksheet_cells_reader(&sheet).map_err(damaged)?;
    let paddings: Vec<_> = cells
        .styles()
        .iter()
        .map(|style| style.number_format.as_ref().map_or(0, |format| padding(&format.format_code)))
        .collect();
    // Each row is written out as wide as the header, however few cells it has.
    let (mut rows, mut widest) = (Vec::<Row>::new(), 0);
    while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(damaged)? {
        let ((row, column), value) = (cell.get_position(), cell.get_value());
        if *value == DataRef::Empty || column as usize >= MAX_COLUMNS {
            continue;
        }
        let line = u64::from(row) + 1;
        if rows.last().is_none_or(|last| last.line != line) {
            if rows.len() * widest >= BATCH_BYTES && !emit(std::mem::take(&mut rows)) {
                return Ok(());
            }
            rows.push(Row { line, ..Row::default() });
        }
        let Some(row) = rows.last_mut() else { continue };
        row.ends.resize(row.ends.len().max(column as usize), row.text.len());
        match text(value, paddings.get(style).copied().unwrap_or(0)) {
            Ok(text) => row.text.extend_from_slice(text.as_bytes()),
            Err(problem) => {
                row.fault =
                    Some(Fault::new("bad_row", format!("column {}: {problem}", column + 1)).into());
            }
        }
        row.ends.push(row.text.len());
        widest = widest.max(row.text.len() + row.ends.len() * size_of::<usize>());
    }
    emit(rows);
    Ok(())
}

/// Unpacks each part that will be held in memory, since the size that a zip file states can be false.
fn check_sizes(file: &File) -> Result<(), String> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let mut sheets = 0_u64;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(damaged)?;
        let name = part.name_raw().to_ascii_lowercase();
        if name.starts_with(b"xl/worksheets/") {
            sheets = sheets.saturating_add(part.size());
        } else if name.ends_with(b".xml")
            && io::copy(&mut io::Read::take(part, MAX_PART + 1), &mut io::sink())
                .map_err(damaged)?
                > MAX_PART
        {
            return Err("the workbook's text is over 128 MiB once unpacked; save it as CSV".into());
        }
    }
    if sheets > MAX_SHEETS {
        Err("the workbook's sheets are over 4 GiB once unpacked".into())
    } else {
        Ok(())
    }
}

fn choose_sheet(workbook: &mut Workbook, wanted: Option<String>) -> Result<Option<String>, String> {
    let sheets: Vec<_> = workbook
        .sheets_metadata()
        .iter()
        .filter(|sheet| sheet.typ == SheetType::WorkSheet)
        .cloned()
        .collect();
    if let Some(wanted) = wanted {
        let found = sheets.iter().find(|sheet| sheet.name.to_lowercase() == wanted.to_lowercase());
        let names =
            || sheets.iter().map(|sheet| sheet.name.as_str()).collect::<Vec<_>>().join(", ");
        return found
            .map(|sheet| Some(sheet.name.clone()))
            .ok_or_else(|| format!("there is no sheet `{wanted}`; there are: {}", names()));
    }
    let mut used = Vec::new();
    for sheet in sheets.into_iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
        let mut cells = workbook.worksheet_cells_reader(&sheet.name).map_err(damaged)?;
        let first = std::iter::from_fn(|| cells.next_cell().transpose())
            .find(|cell| !cell.as_ref().is_ok_and(|cell| *cell.get_value() == DataRef::Empty));
        used.extend(first.transpose().map_err(damaged)?.map(|_| sheet.name));
    }
    if used.len() > 1 {
        return Err(format!(
            "several sheets have data ({}); keep one, or name it with `sheet`",
            used.join(", ")
        ));
    }
    Ok(used.pop())
}

/// A format such as `00000` is how people keep a number's leading zeros.
fn padding(format: &str) -> usize {
    if format.bytes().all(|byte| byte == b'0') { format.len() } else { 0 }
}

fn text<'a>(value: &'a DataRef<'_>, padding: usize) -> Result<std::borrow::Cow<'a, str>, String> {
    Ok(match value {
        DataRef::Empty => "".into(),
        DataRef::SharedString(text) => (*text).into(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text.as_str().into()
        }
        DataRef::Int(number) => format!("{number:0padding$}").into(),
        DataRef::Float(number) if number.fract() == 0.0 => format!("{number:0padding$}").into(),
        DataRef::Float(number) => format!("{number:.*e}", SIGNIFICANT_DIGITS - 1)
            .parse()
            .unwrap_or(*number)
            .to_string()
            .into(),
        DataRef::Bool(value) => value.to_string().into(),
        DataRef::DateTime(time) => iso_8601(time).into(),
        DataRef::Error(error) => return Err(format!("the cell shows the error {error}")),
    })
}

fn iso_8601(time: &ExcelDateTime) -> String {
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    let (date, clock) =
        (format!("{year:04}-{month:02}-{day:02}"), format!("{hour:02}:{minute:02}:{second:02}"));
    match time.as_f64() {
        days if time.is_duration() => {
            jiff::SignedDuration::from_secs((days * 86_400.0).round() as i64).to_string()
        }
        days if days < 1.0 => clock,
        days if days.fract() == 0.0 => date,
        _ => format!("{date}T{clock}"),
    }
}
