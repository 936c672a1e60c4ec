//! Input that looks like events: varied lengths, some escapes and some text that is not ASCII.

use fastrand::Rng;
use serde_json::json;

/// JSON lines of about 300 bytes.
pub fn orders(count: u64) -> String {
    let mut rng = Rng::with_seed(1);
    let notes = [
        "leave at the door",
        "ring \"twice\"\nthen wait",
        "请放在前台",
        "Lieferung für Müller",
        "",
    ];
    let order = |id| {
        let order = json!({
            "id": id,
            "status": rng.choice(["new", "paid", "shipped", "draft"]),
            "amount": rng.u32(..1000),
            "customer": { "id": rng.u32(..), "email": format!("user{}@example.org", rng.u32(..)), "vip": rng.bool() },
            "items": (0..rng.usize(1..4)).map(|_| json!({ "sku": format!("SKU-{}", rng.u16(..)), "count": rng.u8(1..9) })).collect::<Vec<_>>(),
            "note": rng.choice(notes),
            "trace": format!("{:032x}", rng.u128(..)),
            "created": format!("2030-01-{:02}T12:00:00Z", rng.u8(1..29)),
        });
        format!("{order}\n")
    };
    (0..count).map(order).collect()
}
