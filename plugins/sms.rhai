// How many segments a text is sent, and billed, as: 3GPP TS 23.038 and 23.040.

// The GSM-7 alphabet, as the inside of a character class.
fn basic() { "@£$¥èéùìòÇ\\nØø\\rÅåΔ_ΦΓΛΩΠΨΣΘΞÆæßÉ !\"#¤%\\&'()*+,\\-./0-9:;<=>?¡A-ZÄÖÑÜ§¿a-zäöñüà" }

// These take an escape and a second septet.
fn extension() { "\x0C^{}\\[~]|€" }

fn segments(text) {
    if matches(text, `^[${basic()}]*$`) {
        return count_even(text.len(), 160, 153);
    }
    if matches(text, `^[${basic()}\f\^{}\\\[\~\]|€]*$`) {
        let escaped = extension();
        return count(text.to_chars().map(|c| if c in escaped { 2 } else { 1 }), 160, 153);
    }
    // One character outside the alphabet makes the whole text UCS-2, in which an emoji is two units.
    count(text.to_chars().map(|c| if c.to_int() > 0xFFFF { 2 } else { 1 }), 70, 67)
}

// A text that needs several segments gives up some of each to a header.
fn count_even(length, alone, among_several) {
    if length <= alone { 1 } else { (length + among_several - 1) / among_several }
}

// A character of two units is never split between segments.
fn count(widths, alone, among_several) {
    let total = 0;
    let segments = 1;
    let used = 0;
    for width in widths {
        total += width;
        used += width;
        if used > among_several {
            segments += 1;
            used = width;
        }
    }
    if total <= alone { 1 } else { segments }
}
