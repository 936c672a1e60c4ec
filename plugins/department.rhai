// Filter: is there a department to charge, and for how many segments? The `quota` stage does the charging.

if ctx.department == () {
    throw #{ reason: "unknown department", error: "there is no department `" + body.department + "`" };
}
ctx.cost = if ctx.channel == "sms" { sms::segments(meta.params.text) } else { 0 };
true
