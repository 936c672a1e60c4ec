use rust_xlsxwriter::{ExcelDateTime, Format as Style, Workbook};

use super::*;

const CLEAN: [&str; 2] =
    [r#"{"name":"Ann","phone":"007"}"#, r#"{"name":"李, \"B\"","phone":"138"}"#];

/// Each record's payload, or its fault.
fn read(options: &str, input: &[u8]) -> Vec<String> {
    let reading: Reading =
        crate::yaml::from_node(&crate::yaml::parse(options).unwrap(), &Default::default()).unwrap();
    let mut records = reading.records(io::Cursor::new(input.to_vec()));
    let show = |record: Record| {
        record.fault.map_or_else(
            || String::from_utf8(record.payload.into()).unwrap(),
            |fault| format!("! {}", fault.error),
        )
    };
    std::iter::from_fn(|| records.read().unwrap()).flatten().map(show).collect()
}

fn csv(input: &str) -> Vec<String> {
    read("format: csv", input.as_bytes())
}

#[test]
fn csv_as_people_save_it_gives_the_clean_records() {
    let clean = "name,phone\nAnn,007\n\"李, \"\"B\"\"\",138\n";
    let variants = [
        clean.to_owned(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.trim_end().replace("e,p", "e;p").replace("n,0", "n;0").replace("\",1", "\";1"),
        format!(
            "sep=\t\n{}",
            clean.replace("e,p", "e\tp").replace("n,0", "n\t0").replace("\",1", "\"\t1")
        )
        .replace("sep=\t\n", ""),
        format!(
            "sep=|\n{}",
            clean.replace("e,p", "e|p").replace("n,0", "n|0").replace("\",1", "\"|1")
        ),
        clean.replace('\n', ",,\n\n,,\n"),
        format!("Recipients\n{clean}"),
        format!("Recipients,\nExported by accounts,\n,\n{clean}"),
        clean.replace("name,phone", " name , phone "),
    ];
    variants.iter().for_each(|variant| assert_eq!(csv(variant), CLEAN, "{variant:?}"));
    let shouting = format!("Exported,today\n{}", clean.replace("name,phone", "NAME,Phone"));
    assert_eq!(read("{ format: csv, columns: [name, phone] }", shouting.as_bytes()), CLEAN);
    assert_eq!(read("{ format: csv, encoding: gbk }", &encoding_rs::GBK.encode(clean).0), CLEAN);
}

#[test]
fn a_single_column_is_not_split_on_what_is_in_it() {
    assert_eq!(csv("note\na\nb; c\nd\ne\n").len(), 4);
}

#[test]
fn rows_are_not_dropped_as_a_title_above_what_looks_like_data() {
    for input in ["email\na@x\nb@x;c@x\nd@x;e@x\n", "a,b\n1,2\n\n3,4,5\n6,7,8\n7,8,9\n"] {
        assert!(csv(input)[0].contains("the header is in doubt"), "{input}");
    }
    assert_eq!(csv("Sales\nregion,2030\r\r\neu,1\r\r\n"), [r#"{"region":"eu","2030":"1"}"#]);
}

#[test]
fn one_bad_row_is_one_fault() {
    let records = csv("a,b\n1,\"open\n2,x\n3\n4,x,y\n5,\"two\n\nlines\"\n6,\"x\"\n");
    let expected = [
        "! line 2: a quote is not closed",
        r#"{"a":"2","b":"x"}"#,
        "! line 4: the row has 1 cells, and the header 2",
        "! line 5: the row has 3 cells, and the header 2",
        r#"{"a":"5","b":"two\n\nlines"}"#,
        r#"{"a":"6","b":"x"}"#,
    ];
    assert_eq!(records, expected);
    assert!(read("format: csv", b"a,b\n1,\xC4\xE3\n2,x\n")[0].contains("name its `encoding`"));
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    let cases: [(&str, &[u8], &str); 5] = [
        ("format: csv", b"a,a\n1,2\n", "two columns named `a`"),
        ("{ format: csv, columns: phone }", b"a,b\n1,2\n", "no column `phone`; line 1 has: a, b"),
        ("format: xlsx", b"a,b\n", "not an .xlsx workbook"),
        ("format: xlsx", b"PK\x03\x04 cut short", "cannot be read"),
        ("format: csv", b"\xD0\xCF\x11\xE0", "old .xls"),
    ];
    for (options, input, cause) in cases {
        assert!(matches!(&read(options, input)[..], [only] if only.contains(cause)), "{cause}");
    }
    assert!(csv("").is_empty() && csv("a,b\n").is_empty());
}

#[test]
fn a_workbook_gives_cells_as_the_text_that_they_show() {
    let mut workbook = Workbook::new();
    workbook.add_worksheet();
    let sheet = workbook.add_worksheet();
    sheet.write(0, 1, "A title").unwrap();
    sheet.write_row(2, 1, ["phone", "code", "text", "sum", "day", "at", "none"]).unwrap();
    sheet.write_row(4, 1, [8_613_800_138_000_f64]).unwrap();
    sheet.write_with_format(4, 2, 42, &Style::new().set_num_format("00000")).unwrap();
    sheet.write(4, 3, "007").unwrap().write(4, 4, 0.1 + 0.2).unwrap();
    for (column, time) in [(5, "2030-01-31"), (6, "2030-01-31T17:05:00")] {
        let style = Style::new().set_num_format("yyyy-mm-dd hh:mm");
        sheet
            .write_with_format(4, column, ExcelDateTime::parse_from_str(time).unwrap(), &style)
            .unwrap();
    }
    let expected = r#"{"phone":"8613800138000","code":"00042","text":"007","sum":"0.3","day":"2030-01-31","at":"2030-01-31T17:05:00","none":""}"#;
    assert_eq!(read("format: xlsx", &workbook.save_to_buffer().unwrap()), [expected]);

    workbook.add_worksheet().write(0, 0, "Notes").unwrap();
    let several = workbook.save_to_buffer().unwrap();
    assert!(read("format: csv", &several)[0].contains("several sheets have data (Sheet2, Sheet3)"));
    assert_eq!(read("{ format: xlsx, sheet: sheet2 }", &several), [expected]);
}

#[test]
fn two_cells_in_opposite_corners_cost_two_rows() {
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write(0, 0, "a").unwrap().write(1_048_575, 16_383, "z").unwrap();
    let records = read("format: xlsx", &workbook.save_to_buffer().unwrap());
    assert_eq!(records, ["! line 1048576: the row has 16384 cells, and the header 1"]);
}
