//! Input that looks like events: varied lengths, some escapes and some text that is not ASCII.

use fastrand::Rng;
use serde_json::{Value, json};

const NOTES: [&str; 5] =
    ["leave at the door", "ring \"twice\"\nthen wait", "请放在前台", "Lieferung für Müller", ""];

fn lines(count: u64, mut fields: impl FnMut(&mut Rng) -> Value) -> String {
    let mut rng = Rng::with_seed(1);
    let line = |id| {
        let mut event = json!({ "id": id, "status": rng.choice(["new", "paid", "shipped", "draft"]), "amount": rng.u32(..1000) });
        event.as_object_mut().unwrap().append(fields(&mut rng).as_object_mut().unwrap());
        format!("{event}\n")
    };
    (0..count).map(line).collect()
}

fn items(rng: &mut Rng, count: usize) -> Value {
    (0..count)
        .map(|_| json!({ "sku": format!("SKU-{}", rng.u16(..)), "count": rng.u8(1..9) }))
        .collect()
}

/// Flat JSON lines of about 100 bytes.
pub fn readings(count: u64) -> String {
    lines(
        count,
        |rng| json!({ "device": format!("{:016x}", rng.u64(..)), "note": rng.choice(NOTES) }),
    )
}

/// Nested ones of about 300 bytes.
pub fn orders(count: u64) -> String {
    lines(count, |rng| {
        let count = rng.usize(1..4);
        json!({
            "customer": { "id": rng.u32(..), "email": format!("user{}@example.org", rng.u32(..)), "vip": rng.bool() },
            "items": items(rng, count),
            "note": rng.choice(NOTES),
            "trace": format!("{:032x}", rng.u128(..)),
            "created": format!("2030-01-{:02}T12:00:00Z", rng.u8(1..29)),
        })
    })
}

/// About 1 KB, in forty fields.
pub fn profiles(count: u64) -> String {
    let field = |rng: &mut Rng, number: u32| match number % 4 {
        0 => json!(rng.u32(..)),
        1 => json!(f64::from(rng.u32(..100_000)) + 0.25),
        2 => json!(rng.choice(NOTES)),
        _ => json!(format!("{:x}", rng.u64(..))),
    };
    lines(count, |rng| {
        (0..40).map(|number| (format!("field_{number}"), field(rng, number))).collect()
    })
}

/// About 100 KB: half text, half a list.
pub fn documents(count: u64) -> String {
    lines(
        count,
        |rng| json!({ "text": String::from_iter((0..3000).filter_map(|_| rng.choice(NOTES))), "items": items(rng, 1700) }),
    )
}

pub fn table(rows: u64) -> String {
    let mut rng = Rng::with_seed(1);
    let row = |id| {
        let note = rng.choice(["call first", "\"Smith, \"\"Jo\"\"\"", "第三组", "Müller"]).unwrap();
        format!(
            "r{id},+86139{:08},user{}@example.org,sales,{note}\n",
            rng.u32(..100_000_000),
            rng.u32(..)
        )
    };
    String::from("id,phone,email,department,note\n")
        + String::from_iter((0..rows).map(row)).as_str()
}
