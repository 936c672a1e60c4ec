// Dead letters and held messages: search, inspect, and act.

import { act, get } from "./api.js";
import { el, empty, exact, fill, moment, payload, refill, toast } from "./dom.js";

const PAGE = 25;
const SHELVES = {
  dead: {
    nothing: "No dead letters here.",
    actions: [["replay", "Replay", "Replayed"], ["purge", "Purge", "Purged", "deleted"]],
    cells: (letter) => [moment(letter.time), letter.step, el("span.pill.dead", {}, letter.reason), letter.error],
  },
  held: {
    nothing: "Nothing is held here.",
    actions: [["release", "Release", "Released", "sent on now"], ["cancel", "Cancel", "Cancelled", "deleted"]],
    cells: (held) => [
      moment(held.due ?? held.since), held.step, el("span.pill.held", {}, held.reason),
      [held.priority != null && `priority ${held.priority}`, held.held_under && `key ${held.held_under}`].filter(Boolean).join(", "),
    ],
  },
};

export function storedPanel(root, pipeline, shelf) {
  const { nothing, actions, cells } = SHELVES[shelf];
  const [overview, list] = [el("div.overview"), el("div.rows")];
  const search = el("input", { type: "search", placeholder: "Payload, key, id or error", "aria-label": "Search" });
  const more = el("button.more", { hidden: true, onclick: () => load(true) }, "More");
  let [filter, next, edition, ticks] = [{ pipeline }, null, 0, 0];

  async function load(append = false) {
    const own = ++edition;
    try {
      const page = await get(shelf, { ...filter, limit: PAGE, after: append && next });
      if (own !== edition) return;
      next = page.next;
      more.hidden = !next;
      fill(list, append && [...list.querySelectorAll("details")], page.messages.map(row));
      if (!list.children.length) fill(list, empty(next ? "Nothing so far. There is more to search." : nothing));
    } catch (error) {
      toast(error.message, true);
    }
  }

  function buttons(selector, suffix, which) {
    return actions.map(([action, label, done, consequence]) => {
      const onclick = async () => {
        if (consequence && !confirm(`${which()} will be ${consequence}. This cannot be undone.`)) return;
        await act(`${shelf}/${action}`, selector(), ({ count, busy }) => `${done} ${exact(count)}${busy ? `; ${exact(busy)} were being delivered` : ""}`);
        await Promise.all([load(), summarise()]);
      };
      return el(consequence === "deleted" ? "button.danger" : "button", { type: "button", onclick }, label + suffix);
    });
  }

  function row(message) {
    const { body, ...facts } = message;
    const selector = () => ({ pipeline: `${message.pipeline}/${message.step}`, id: message.id });
    return el("details", {},
      el("summary", {}, cells(message).map((cell) => el("span", {}, cell)), el("code", {}, payload(body).slice(0, 200))),
      el("div.inspect", {}, el("pre", {}, payload(body, 2)), el("pre.muted", {}, payload(facts, 2)), el("div.toolbar", {}, buttons(selector, "", () => "This message"))));
  }

  async function summarise() {
    if (shelf !== "held") return;
    const counts = await get("overview", { pipeline });
    refill(overview, counts, () => [
      bars("By reason", Object.entries(counts.by_reason)), bars("By priority", counts.by_priority), bars("By due time", counts.by_due),
      counts.uncounted > 0 && el("p.muted", {}, `${exact(counts.uncounted)} more wait behind those counted by priority and due time.`),
    ]);
  }

  const onsubmit = (event) => {
    event.preventDefault();
    filter = { pipeline, ...(search.value && { contains: search.value }) };
    load();
  };
  const all = () => (filter.contains ? `All of ${pipeline} that contain “${filter.contains}”` : `All of ${pipeline}`);
  fill(root, overview, el("form.toolbar", { onsubmit }, search, el("button.primary", {}, "Search"), buttons(() => filter, " all", all)), list, more);
  load();
  return {
    async refresh() {
      if (ticks++ % 5) return;
      const isUntouched = !filter.contains && !list.querySelector("details[open]") && list.children.length <= PAGE;
      await Promise.all([summarise(), ticks > 1 && isUntouched && !list.matches(":hover, :focus-within") && load()]);
    },
  };
}

function bars(title, counts) {
  const most = Math.max(0, ...counts.map(([, count]) => count));
  const bar = ([name, count]) => [el("span", {}, name), el("span.bar", {}, el("i.held", { style: { width: `${(100 * count) / most}%` } })), el("b", {}, exact(count))];
  return most > 0 && el("div", {}, el("h2", {}, title), el("div.bars", {}, counts.filter(([, count]) => count).map(bar)));
}
