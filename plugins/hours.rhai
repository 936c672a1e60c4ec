// Filter: is it from `vars.from` o'clock to before `vars.until` where the recipient is?

let zone = vars.timezone;
for column in body.keys() {
    if column.to_lower() == "timezone" && body[column] != "" {
        zone = body[column];
    }
}
let local = hour(now(), zone);
if local < vars.from || local >= vars.until {
    discard("outside allowed hours");
}
true
