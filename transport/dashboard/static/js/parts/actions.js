// Every control that changes something. A read-only token sees them all disabled.

import { path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, shortId } from "../core/format.js";
import { refreshAll } from "../core/live.js";
import { link } from "../core/router.js";
import { session } from "../core/session.js";
import { icon } from "./icons.js";
import { notify, openDialog } from "./notices.js";

const underWay = new WeakSet();

function control(label, onclick, { style, shape } = {}) {
  // The key stops one button turning into another under the pointer. Pause and Resume share one, to keep focus.
  const props = {
    key: label === "Resume" ? "Pause" : label,
    class: style,
    disabled: session.readOnly,
    onclick,
  };
  return h(
    "button.button",
    { ...props, title: session.readOnly && "This token is read-only" },
    shape && icon(shape),
    label,
  );
}

/** `change` acts and shows a notice. A double click's second click is ignored: it could hit the next row. */
function atOnce(label, change, looks) {
  async function onclick({ currentTarget: button, detail: clicks }) {
    if (clicks > 1 || underWay.has(button)) return;
    underWay.add(button);
    await change().catch((error) => notify(error.message, { failed: true }));
    await refreshAll();
    underWay.delete(button);
  }
  return control(label, onclick, looks);
}

function afterAsking(label, dialog, looks) {
  const submit = (values) => dialog.submit(values).finally(refreshAll);
  return control(label, () => openDialog({ confirm: label, ...dialog, submit }), looks);
}

const posting = (where, done, body) => () => post(where, body).then(() => notify(done));
const field = (label, input) => h("label.field", h("span", label), input);

export function runActions(run) {
  const at = path`workflows/${run.id}`;
  if (run.state === "running" || run.state === "paused") {
    const cancel = {
      title: `Cancel this run of ${run.name}?`,
      body: [
        h("p", "Its unfinished steps and child runs are cancelled."),
        h(
          "label.choice",
          h("input", { type: "checkbox", name: "undo", checked: true }),
          "Undo completed steps that have a compensator",
        ),
      ],
      danger: true,
      submit: ({ undo }) =>
        post(`${at}/cancel`, { compensate: Boolean(undo) }).then(() => notify("The run was cancelled.")),
    };
    return [
      run.state === "paused"
        ? atOnce("Resume", posting(`${at}/resume`, "The run was resumed."), {
            style: "primary",
            shape: "play",
          })
        : atOnce("Pause", posting(`${at}/pause`, "The run was paused."), { shape: "pause" }),
      afterAsking("Cancel run", cancel, { shape: "ban" }),
    ];
  }
  if (run.state === "completed" || run.state === "compensating") return null;
  if (run.parent_id)
    return h("a.button", { href: link(`runs/${run.parent_id}`) }, "Retry from the parent run");
  const label = run.state === "compensation_failed" ? "Retry rollback" : "Retry run";
  return atOnce(label, posting(`${at}/retry`, "The run is going again."), {
    style: "primary",
    shape: "again",
  });
}

const NAME = "callboard name";

export function gateActions(runId, step, message) {
  const common = [
    message && h("p.quote", message),
    field(
      "Your name (optional)",
      h("input", { name: "by", value: localStorage.getItem(NAME), autocomplete: "name" }),
    ),
  ];
  const decide =
    (verb, done) =>
    async ({ by, reason, data }) => {
      localStorage.setItem(NAME, by.trim());
      const body = JSON.stringify({ step, by: by.trim() || null, reason: reason?.trim() || null });
      await post(
        path`workflows/${runId}/${verb}`,
        data?.trim() ? `${body.slice(0, -1)},"data":${checked(data)}}` : body,
      );
      notify(`${done} ${step}.`);
    };
  const data = field(
    "Data for later steps (JSON, optional)",
    h("textarea.mono", { name: "data", rows: 3, spellcheck: "false" }),
  );
  const reason = field("Reason (optional)", h("textarea", { name: "reason", rows: 3 }));
  const approve = { title: `Approve ${step}?`, body: [common, data], submit: decide("approve", "Approved") };
  const reject = {
    title: `Reject ${step}?`,
    body: [common, reason],
    danger: true,
    submit: decide("reject", "Rejected"),
  };
  return [afterAsking("Approve", approve, { style: "primary" }), afterAsking("Reject", reject)];
}

/** The text is sent as it was typed, so that no number in it is rounded. */
function checked(json) {
  try {
    JSON.parse(json);
  } catch (error) {
    throw new Error(`The data is not JSON: ${error.message}`);
  }
  return json;
}

export function jobActions(job) {
  if (job.ended_at) return null;
  const dialog = {
    title: `Cancel this ${job.task} job?`,
    body: h(
      "p",
      job.run_id ? "Its step does not complete, which can stop its run." : "It is not tried again.",
    ),
    danger: true,
    submit: posting(path`jobs/${job.id}/cancel`, "The job was cancelled."),
  };
  return afterAsking("Cancel job", dialog, { shape: "ban" });
}

export function replayAction(letter) {
  async function replay() {
    const { job_id: id } = await post(path`dlq/${letter.id}/replay`);
    notify("Replayed as job", { link: h("a.mono", { href: link(`jobs/${id}`) }, shortId(id)) });
  }
  return atOnce("Replay", replay, { shape: "again" });
}

const MOST_REPLAYS = 1000;

export function replayAllAction(filter) {
  async function submit() {
    const reply = await post("dlq/replay", { ...filter, limit: MOST_REPLAYS });
    const { replayed, remaining, in_runs: inRuns, results } = reply;
    const more = remaining ? ` ${plural(remaining, "letter")} still to go.` : "";
    const steps = inRuns ? ` Left ${plural(inRuns, "step letter")} alone: retry the run instead.` : "";
    const refusal = results.find((result) => result.error)?.error;
    const rest = refusal ? ` ${results.length - replayed} could not be: ${refusal}` : "";
    notify(`Replayed ${plural(replayed, "dead letter")}.${more}${steps}${rest}`, { failed: Boolean(refusal) });
  }
  const body = h(
    "p",
    `Each one that matches the filters and has not been replayed gets a new job, up to ${plural(MOST_REPLAYS, "letter")} at a time, oldest first. Steps' letters are left alone: retry their runs.`,
  );
  return afterAsking("Replay all", { title: "Replay these dead letters?", body, submit }, { shape: "again" });
}

function pauseAction(at, name, paused, body) {
  return paused
    ? atOnce("Resume", posting(`${at}/resume`, `Resumed ${name}.`, body), { shape: "play" })
    : atOnce("Pause", posting(`${at}/pause`, `Paused ${name}.`, body), { shape: "pause" });
}

// The name goes in the body, since a browser drops "." and ".." from a path, however they are escaped.
export const queueActions = ({ name, paused }) => pauseAction("queues", name, paused, { queue: name });

export function scheduleActions(schedule) {
  const at = path`cron/${schedule.id}`;
  const dialog = {
    title: `Delete the schedule ${schedule.name}?`,
    body: h(
      "p",
      "What it has started is left alone. One that a running app declares cannot be deleted: pause it.",
    ),
    danger: true,
    submit: () => remove(at).then(() => notify(`Deleted ${schedule.name}.`)),
  };
  return [pauseAction(at, schedule.name, schedule.paused), afterAsking("Delete", dialog)];
}
