// A job's attempts, input and result, as both its own page and its step's panel show them.

import { h } from "../core/dom.js";
import { between, timeOfDay } from "../core/format.js";
import { badge } from "./states.js";
import { textBlock, valueBlock } from "./value.js";

const MOST_ATTEMPTS = 50;
const FIRST_KEPT = 5;

export const hasMembers = (value) => Object.keys(value ?? {}).length > 0;

/** The latest attempt comes first, and is expanded if it explains why the job has not completed. */
export function attempts(job) {
  // A job that polls keeps only its first few attempts and its latest, so those between have no known number.
  const dropped = job.deliveries - job.attempts.length;
  const title = (index) => {
    if (index === job.attempts.length - 1) return `Attempt ${job.deliveries}`;
    return dropped > 0 && index >= FIRST_KEPT ? "Later attempt" : `Attempt ${index + 1}`;
  };
  const attemptView = (attempt, index) => {
    const summary = [
      h("strong", title(index)),
      badge(attempt.ending ?? "running"),
      h(
        "span.faint",
        { title: `On ${attempt.worker}` },
        `${timeOfDay(attempt.started_at)} · ${between(attempt.started_at, attempt.ended_at)}`,
      ),
    ];
    if (!attempt.error) return h("li", { key: index }, h("div.summary", summary));
    // Python's tracebacks end with the error, but a worker in another language may send only the stack.
    const detail = [
      !attempt.traceback?.includes(attempt.error) && textBlock("Error", attempt.error),
      attempt.traceback && textBlock("Traceback", attempt.traceback),
    ];
    return h(
      "li",
      { key: index },
      h("details", { open: index === job.attempts.length - 1 }, h("summary.summary", summary), detail),
    );
  };
  const hidden = job.attempts.length - MOST_ATTEMPTS;
  return h(
    "ol.attempts",
    job.attempts.map(attemptView).slice(-MOST_ATTEMPTS).reverse(),
    hidden > 0 && h("li.faint", `and ${hidden} earlier`),
    dropped > 0 && h("li.faint", `${dropped} that spent no retry are not kept`),
  );
}

export function inputs(job, context) {
  return [
    job.progress !== null && valueBlock("Progress", job.progress),
    job.args.length > 0 && valueBlock("Arguments", job.args),
    (hasMembers(job.payload) || !job.run_id) && valueBlock("Payload", job.payload),
    hasMembers(context) && valueBlock("Input context", context),
    hasMembers(job.metadata) && valueBlock("Metadata", job.metadata),
  ];
}
