// Filter: is the recipient a member? `vars.unknown` says whether others `stop` here or go on.

if ctx.member == () && vars.unknown == "stop" {
    discard("not a member");
}
true
