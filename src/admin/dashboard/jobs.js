// The latest uploads, each with its progress.

import { get } from "./api.js";
import { el, empty, exact, moment, pill, refill } from "./dom.js";

const OUTCOMES = ["delivered", "discarded", "dead"];

export function jobsPanel(root, pipeline) {
  return {
    async refresh() {
      const jobs = (await get("jobs")).filter((job) => job.source.startsWith(`${pipeline}/`));
      const minute = Math.floor(Date.now() / 60000);
      refill(root, [jobs, minute], () => (jobs.length ? jobs.map(row) : empty("No jobs. An http source with “jobs: true” takes uploads.")));
    },
  };
}

function row(job) {
  const settled = job.total - job.pending;
  const share = (outcome) => el(`i.${outcome}`, { style: { width: `${(100 * job[outcome]) / Math.max(job.total, 1)}%` } });
  return el("div.job", {},
    el("div.toolbar", {}, el("code", {}, job.job), pill(job.state), el("span.muted.grow", {}, moment(job.created)), el("b", {}, `${exact(settled)} of ${exact(job.total)}`)),
    el("div.bar", { role: "progressbar", "aria-valuenow": settled, "aria-valuemax": job.total }, OUTCOMES.map(share)),
    el("div.toolbar", {},
      OUTCOMES.map((outcome) => el(`span.legend.${outcome}`, {}, `${outcome} `, el("b", {}, exact(job[outcome])))),
      Object.entries(job.reasons).map(([reason, count]) => el("span.pill", {}, `${reason}: ${exact(count)}`))));
}
