// Filter: works out how a row is to be reached. A row that cannot be is a dead letter.

if (meta.params.text ?? "") == "" {
    throw #{ reason: "no text", error: "the upload has no `text` field" };
}
let to = replace_matches(body.recipient, "[\\s()]", "");
if matches(to, "^[^@]+@[^@]+\\.[^@]+$") {
    ctx.channel = "email";
    ctx.to = to.to_lower();
} else if matches(to, "^\\+?(\\d[-.]?){6,15}$") {
    ctx.channel = "sms";
    ctx.to = replace_matches(to, "[-.]", "");
} else {
    throw #{ reason: "bad recipient", error: "`" + body.recipient + "` is neither a phone number nor an address" };
}
ctx.department_name = replace_matches(body.department.to_lower(), "^\\s+|\\s+$", "");
true
