// Script: lets a row through to be counted as delivered only on a good receipt.

if meta.signal == () {
    throw #{ reason: "no receipt", error: "the gateway took the message, and no receipt came in time" };
}
if !meta.signal.good {
    throw #{ reason: "undelivered", error: `the gateway's receipt says ${meta.signal.status}` };
}
body.segments = ctx.cost;
